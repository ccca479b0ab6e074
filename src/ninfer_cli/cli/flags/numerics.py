"""The flags that change a model's numbers, which every command that loads one shares."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option, switch

if TYPE_CHECKING:
    from ninfer_cli.engine.options import RuntimeOptions

PrefillA8 = Annotated[
    bool | None, switch("prefill-a8", "Multiply long prompts at 8 bits. By default, where the file allows it.")
]
"""Not in the group, as `doctor` does without it."""


@dataclass(frozen=True)
class Flags:
    """Use as `numerics: model_flags.Flags = model_flags.DEFAULTS`, under `with_flag_groups`."""

    rope_yarn: Annotated[
        bool, switch("rope-yarn", "Stretch positions with YaRN to a context past the model's own.")
    ] = False
    rope_yarn_factor: Annotated[
        float, option("--rope-yarn-factor", "X", "YaRN at this factor, 1 to 4, for any context.")
    ] = 1.0
    prefill_a4: Annotated[
        bool, switch("prefill-a4", "Multiply long prompts by NVFP4 weights at 4 bits, on sm_120. Untried on one.")
    ] = False
    mlp_a8_decode: Annotated[
        bool, switch("mlp-a8-decode", "Multiply the MLP at 8 bits in steps of over 16 tokens.")
    ] = False
    gdn_state_fp16: Annotated[bool, switch("gdn-state-fp16", "Halve DeltaNet's state by keeping it in fp16.")] = False
    embedding_q4: Annotated[bool, switch("embedding-q4", "Load the embedding at 4 bits.")] = False
    embedding_q6: Annotated[bool, switch("embedding-q6", "Load the embedding at 6 bits.")] = False
    lm_head_q4: Annotated[bool, switch("lm-head-q4", "Load the output head at 4 bits.")] = False
    lm_head_q6: Annotated[bool, switch("lm-head-q6", "Load the output head at 6 bits.")] = False
    mtp_experts_q4: Annotated[bool, switch("mtp-experts-q4", "Load the MTP layer's experts at 4 bits.")] = False

    def applied(self, options: "RuntimeOptions") -> "RuntimeOptions":
        return options.updated(
            rope_yarn=self.rope_yarn,
            rope_yarn_factor=self.rope_yarn_factor,
            prefill_a4=self.prefill_a4,
            mlp_a8_decode=self.mlp_a8_decode,
            gdn_state_fp16=self.gdn_state_fp16,
            embedding_bits=_bits("embedding", self.embedding_q4, self.embedding_q6),
            lm_head_bits=_bits("lm-head", self.lm_head_q4, self.lm_head_q6),
            mtp_experts_q4=self.mtp_experts_q4,
        )


DEFAULTS = Flags()


def _bits(matrix: str, q4: bool, q6: bool) -> int | None:
    if q4 and q6:
        raise NinferError(f"--{matrix}-q4 contradicts --{matrix}-q6; leave one out")
    return 4 if q4 else 6 if q6 else None
