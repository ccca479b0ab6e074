"""The markers with which a model family writes its reasoning, its tool calls and the end of its turn."""

from dataclasses import dataclass

ANSWER_GAP = "\n\n"

MENTION_MARKS = r"`'\".,;:)\]\u2019\u201d\u3001\u3002\u300d\uff09\uff0c"
"""A character class of closing quotes and punctuation. In mid-line, a closing marker before one is a mention."""
ANSWER_STARTS = "A-Za-z0-9`"
"""A character class. A mark before one of these belongs to the answer, as in `"Four"` or a code fence."""

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
"""The reasoning efforts, from least to most."""


@dataclass(frozen=True)
class Syntax:
    """The defaults are ChatML's as Qwen extends it, which fine-tuned models of other families follow too.

    In Qwen's call form, a call's markers must be tags in angle brackets. The others may be any text.
    """

    think_open: str = "<think>"
    think_close: str = "</think>"
    think_on_lines: bool = True
    """Whether line breaks frame the reasoning. If not, its closing marker is never a mere mention."""
    think_opens_line: bool = False
    """Whether a line break follows the opening marker, even without `think_on_lines`."""
    always_reasons: bool = False
    """Whether the model reasons whatever its template is asked for, so that only an empty block stops it."""
    answer_gap: str = ANSWER_GAP
    """What is put after a closing marker that the model did not write itself. It is empty, or `ANSWER_GAP`."""
    answer_open: str = ""
    """The header that follows the reasoning if an answer does. A syntax with one has a header before each call too."""
    efforts: tuple[str, ...] = EFFORTS
    """Those that the model knows, where its template takes any."""
    call_form: str = "qwen"
    """The name of one of `text.forms.FORMS`."""
    call_open: str = "<tool_call>"
    call_close: str = "</tool_call>"
    """This is empty where a call ends with its JSON."""
    inner_markers: tuple[str, ...] = ()
    """The markers inside a call, and the tokens that are only a part of another marker."""
    quotable: tuple[str, ...] = ()
    """The markers, all ending in `>`, that only their token tells from a quotation of them."""
    result_open: str = "<tool_response>"
    result_close: str = "</tool_response>"
    turn_ends: tuple[str, ...] = ("<|im_end|>", "<|eot_id|>")
    """Added tokens that stop generation, since a fine-tuned model's files often name only its base model's EOS."""
    budget_notice: str = (
        "\n\n Considering the limited time by the user, I have to give the solution based on the thinking directly "
        "now.\n"
    )

    @property
    def parsed_markers(self) -> tuple[str, ...]:
        """The markers that the parsers must see in the output, even if they are special tokens."""
        return self.think_open, self.think_close, self.call_open, self.call_close, *self.inner_markers

    @property
    def opening(self) -> str:
        """The text that opens the reasoning."""
        return self.think_open + "\n" * (self.think_on_lines or self.think_opens_line)

    @property
    def ending(self) -> str:
        """The text that is forced to end the reasoning."""
        return self.think_close + self.answer_gap

    @property
    def budget_spent(self) -> str:
        """The text that is forced to end the reasoning when the thinking budget runs out."""
        return self.budget_notice + self.ending

    def closing(self, message: str | None) -> str:
        """`budget_spent`, with `message` for its notice if there is one. That may end with a closing marker."""
        if message is None:
            return self.budget_spent
        notice = message.partition(DEFAULT_SYNTAX.think_close)[0].partition(self.think_close)[0]
        ends_line = notice.endswith("\n") or not self.think_on_lines
        return notice + "\n" * (not ends_line) + self.ending


DEFAULT_SYNTAX = Syntax()
