"""NInfer's flags for the control of reasoning, in `run` and `serve`, and llama.cpp's for its format."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option, switch
from ninfer_cli.cli.terminal.help import REASONING

_SAMPLER_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence": "presence_penalty",
    "frequency": "frequency_penalty",
}


@dataclass(frozen=True)
class ReasoningFlags:
    heading = REASONING

    thinking_budget_message: Annotated[
        str | None, option("--thinking-budget-message", "TEXT", "The words that close the reasoning at its budget.")
    ] = None
    reasoning_loop: Annotated[
        Literal["off", "stop", "conclude"],
        option("--reasoning-loop", "ACTION", "If the reasoning repeats itself: off (default), stop or conclude."),
    ] = "off"
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "deepseek-legacy", "none"],
        option(
            "--reasoning-format", "FORMAT", "none leaves the reasoning in a chat's content; deepseek-legacy copies it."
        ),
    ] = "auto"
    post_thinking: Annotated[bool | None, switch("post-thinking", "Sample the answer at temperature 0.2.")] = None
    post_thinking_temperature: Annotated[
        float | None, option("--post-thinking-temperature", "X", "The temperature after the reasoning.")
    ] = None
    post_thinking_top_p: Annotated[float | None, option("--post-thinking-top-p", "X", "The top-p after it.")] = None
    post_thinking_top_k: Annotated[int | None, option("--post-thinking-top-k", "N", "The top-k after it.")] = None
    post_thinking_sampler: Annotated[
        str | None, option("--post-thinking-sampler", "LIST", "Several at once, such as temp=0.2,top_k=20,presence=0.")
    ] = None

    def settings(self) -> dict[str, Any]:
        """Keywords for `Settings`. Any value for the answer's sampling implies `--post-thinking`."""
        single = {name: getattr(self, f"post_thinking_{name}") for name in ("temperature", "top_p", "top_k")}
        sampling = _read_sampler(self.post_thinking_sampler)
        sampling |= {name: value for name, value in single.items() if value is not None}
        wanted = bool(sampling) if self.post_thinking is None else self.post_thinking
        return {
            "thinking_budget_message": self.thinking_budget_message,
            "reasoning_loop": self.reasoning_loop,
            "reasoning_format": self.reasoning_format,
            "post_thinking": wanted and sampling,
        }


def _read_sampler(text: str | None) -> dict[str, float]:
    sampling: dict[str, float] = {}
    for entry in () if text is None else text.split(","):
        key, _, value = map(str.strip, entry.partition("="))
        try:
            sampling[_SAMPLER_KEYS[key]] = int(value) if key == "top_k" else float(value)
        except (KeyError, ValueError):
            keys = ", ".join(_SAMPLER_KEYS)
            raise NinferError(
                f"--post-thinking-sampler takes KEY=NUMBER pairs with the keys {keys}, not {entry[:40]!r}"
            ) from None
    return sampling
