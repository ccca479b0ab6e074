"""The sampling flags of `run` and `serve`."""

from dataclasses import dataclass
from typing import Annotated

from ninfer_cli.cli.flags.common import option, switch
from ninfer_cli.cli.terminal.help import SAMPLING


@dataclass(frozen=True)
class SamplingFlags:
    """Each field is the field of `Settings` that has its name."""

    heading = SAMPLING

    greedy: Annotated[bool, switch("greedy", "Always take the best token.")] = False
    temperature: Annotated[float | None, option("--temperature", "X", "0 to 2. Default: the model's.")] = None
    top_p: Annotated[float | None, option("--top-p", "X", "0 to 1. Default: the model's.")] = None
    top_k: Annotated[int | None, option("--top-k", "N", "0 keeps every token. Default: the model's.")] = None
    min_p: Annotated[float | None, option("--min-p", "X", "0 to 1. Default: the model's.")] = None
    presence_penalty: Annotated[float | None, option("--presence-penalty", "X", "-2 to 2. Default: the model's.")] = (
        None
    )
    frequency_penalty: Annotated[float | None, option("--frequency-penalty", "X", "-2 to 2. Default: the model's.")] = (
        None
    )
    repetition_penalty: Annotated[
        float | None, option("--repetition-penalty", "X", "0.1 to 10; 1 is none. Default: the model's.")
    ] = None
    repeat_last_n: Annotated[
        int | None, option("--repeat-last-n", "N", "How many of the latest tokens it counts. Default: all.")
    ] = None
