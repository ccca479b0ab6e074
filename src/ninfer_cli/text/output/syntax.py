"""The markers with which a model family writes its reasoning, its tool calls and the end of its turn."""

from dataclasses import dataclass

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
ANSWER_GAP = "\n\n"

MENTION_MARKS = r"`'\".,;:)\]\u2019\u201d\u3001\u3002\u300d\uff09\uff0c"
"""Closing quotes and punctuation, for a character class. In mid-line, a closing tag before one is a mention."""
ANSWER_STARTS = "A-Za-z0-9`"
"""For a character class. A mark before one of these belongs to the answer, as in `"Four"` or a code fence."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
"""From least to most."""

BUDGET_SPENT = (
    "\n\n Considering the limited time by the user, I have to give the solution based on the thinking directly now.\n"
    f"{THINK_CLOSE}{ANSWER_GAP}"
)
"""What is put in the model's mouth when its thinking budget runs out."""


@dataclass(frozen=True)
class Syntax:
    """The defaults are ChatML's as Qwen extends it, which fine-tuned models of other families follow too."""

    think_open: str = "<think>"
    think_close: str = "</think>"
    call_open: str = "<tool_call>"
    call_close: str = "</tool_call>"
    result_open: str = "<tool_response>"
    result_close: str = "</tool_response>"
