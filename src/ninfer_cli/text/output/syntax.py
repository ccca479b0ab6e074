"""The markers with which a model family writes its reasoning, its tool calls and the end of its turn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Syntax:
    """The defaults are ChatML's as Qwen extends it, which fine-tuned models of other families follow too."""

    think_open: str = "<think>"
    think_close: str = "</think>"
    call_open: str = "<tool_call>"
    call_close: str = "</tool_call>"
    result_open: str = "<tool_response>"
    result_close: str = "</tool_response>"
