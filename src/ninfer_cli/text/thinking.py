"""How Qwen models frame their reasoning."""

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
ANSWER_GAP = "\n\n"

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
"""From least to most."""

BUDGET_SPENT = (
    "\n\n Considering the limited time by the user, I have to give the solution based on the thinking directly now.\n"
    f"{THINK_CLOSE}{ANSWER_GAP}"
)
"""What is put in the model's mouth when its thinking budget runs out."""
