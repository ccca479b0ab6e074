"""The flags that change a model's numbers, which every command that loads one shares."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.options import option, switch

if TYPE_CHECKING:
    from ninfer_cli.engine.options import RuntimeOptions

RopeYarn = Annotated[bool, switch("rope-yarn", "Stretch positions with YaRN to a context past the model's own.")]
RopeYarnFactor = Annotated[float, option("--rope-yarn-factor", "X", "YaRN at this factor, 1 to 4, for any context.")]
PrefillA8 = Annotated[
    bool | None, switch("prefill-a8", "Multiply long prompts at 8 bits. By default, where the file allows it.")
]
GdnStateFp16 = Annotated[bool, switch("gdn-state-fp16", "Keep DeltaNet's state in fp16, at half the size.")]
EmbeddingQ4 = Annotated[bool, switch("embedding-q4", "Load the embedding at 4 bits.")]
EmbeddingQ6 = Annotated[bool, switch("embedding-q6", "Load the embedding at 6 bits.")]
LmHeadQ4 = Annotated[bool, switch("lm-head-q4", "Load the output head at 4 bits.")]
LmHeadQ6 = Annotated[bool, switch("lm-head-q6", "Load the output head at 6 bits.")]
MtpExpertsQ4 = Annotated[bool, switch("mtp-experts-q4", "Load the MTP layer's experts at 4 bits.")]


def with_precision(
    options: "RuntimeOptions",
    gdn_state_fp16: bool,
    embedding_q4: bool,
    embedding_q6: bool,
    lm_head_q4: bool,
    lm_head_q6: bool,
    mtp_experts_q4: bool,
) -> "RuntimeOptions":
    return replace(
        options,
        gdn_state_fp16=gdn_state_fp16,
        embedding_bits=_bits("embedding", embedding_q4, embedding_q6),
        lm_head_bits=_bits("lm-head", lm_head_q4, lm_head_q6),
        mtp_experts_q4=mtp_experts_q4,
    )


def _bits(matrix: str, q4: bool, q6: bool) -> int | None:
    if q4 and q6:
        raise NinferError(f"--{matrix}-q4 contradicts --{matrix}-q6; leave one out")
    return 4 if q4 else 6 if q6 else None
