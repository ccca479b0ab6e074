"""Where a chat completion carries its reasoning, by llama.cpp's `reasoning_format`."""

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.text.output.syntax import ANSWER_GAP


class ReasoningPlacer:
    """Places the reasoning of one choice. In the content it stands between the model's own markers."""

    def __init__(self, request: Request) -> None:
        syntax, prompt = request.tokenizer.syntax, request.prompt
        self._format = request.settings.reasoning_format
        self._opening = syntax.opening
        self._closing = syntax.think_close + ANSWER_GAP
        self._open = prompt.in_reasoning and not prompt.text.rstrip().endswith(syntax.think_open)
        """Whether the content is inside the markers, as it is at once if a client's reasoning is continued."""

    def place(self, reasoning: str, text: str, *, calls: bool) -> tuple[str, str]:
        """`reasoning_content` and `content` for the next part of a reply. Reasoning that nothing follows stays open."""
        if self._format not in ("none", "deepseek-legacy"):
            return reasoning, text
        content = reasoning
        if reasoning and not self._open:
            content, self._open = self._opening + reasoning, True
        if self._open and (text or calls):
            content, self._open = content + self._closing, False
        return "" if self._format == "none" else reasoning, content + text
