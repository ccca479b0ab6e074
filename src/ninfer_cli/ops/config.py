"""What a backend is built for: the sizes of its buffers, and the options that change a model's numbers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.batch import MAX_VERIFIED_TOKENS

KV_DTYPES = ("bf16", "int8", "fp8", "rk8v4", "rk4v4", "rk2v4-e8", "nvfp4", "k8v4")
QUANTISED_HEAD_SIZES = (64, 128, 256)
"""Every KV format but bf16 needs a head of whole quantisation groups, whose size has a Hadamard matrix."""
MAX_YARN_FACTOR = 4


@dataclass(frozen=True)
class Numerics:
    """Every option that changes a model's numbers. Each field is a keyword of `Engine`, and a part of the disk key."""

    kv_dtype: str = "bf16"
    rope_yarn: bool = False
    """Whether YaRN stretches positions to a `max_context` past the native one."""
    rope_yarn_factor: float = 1.0
    """A value above 1 is YaRN's factor at any context."""
    prefill_a8: bool | None = None
    """Whether large-M GEMMs run as W8A8. None leaves it to `Parameter.allows_a8`, then to `fast_int8`."""
    mlp_a8_decode: bool = False
    """Whether a dense MLP takes 8-bit activations in passes of over 16 tokens that are too small for cuBLAS."""
    prefill_a4: bool = False
    """Whether large-M GEMMs with NVFP4 weights take NVFP4 activations, on a card that can multiply them."""
    gdn_state_fp16: bool = False
    """Whether DeltaNet's state is rounded to fp16 after each span, and after each verified token."""
    embedding_bits: int | None = None
    """The embedding is requantised to this many bits as it loads, if that makes it smaller."""
    lm_head_bits: int | None = None
    mtp_experts_q4: bool = False

    def __post_init__(self) -> None:
        if self.kv_dtype not in KV_DTYPES:
            raise NinferError(f"there is no KV format {self.kv_dtype!r}; choose one of {', '.join(KV_DTYPES)}")
        factor: object = self.rope_yarn_factor
        if not (isinstance(factor, int | float) and 1 <= factor <= MAX_YARN_FACTOR):
            raise NinferError(f"rope-yarn-factor must be a number from 1 to {MAX_YARN_FACTOR}, not {factor!r}")
        for name, bits in (("embedding_bits", self.embedding_bits), ("lm_head_bits", self.lm_head_bits)):
            if bits not in (None, 4, 6):
                raise NinferError(f"{name} must be 4, 6 or None, not {bits!r}")

    def exact(self) -> "Numerics":
        """Return a baseline: the same KV format and positions, with every other approximation off."""
        return Numerics(self.kv_dtype, self.rope_yarn, self.rope_yarn_factor, prefill_a8=False)

    def without_quantised_activations(self) -> "Numerics":
        return replace(self, prefill_a8=False, prefill_a4=False, mlp_a8_decode=False)


EXACT = Numerics().exact()


class Yarn(NamedTuple):
    """Stretches rotary positions to `factor` times the context that the model was trained for."""

    factor: float
    native_context: int


@dataclass(frozen=True)
class BackendConfig:
    pass_tokens: int
    """The most tokens in one pass, at least `slots`."""
    slots: int
    """The most sequences alive at once."""
    tokenizer_size: int
    """Ids below this may be sampled."""
    numerics: Numerics = EXACT
    span_pages: int = 1 << 14
    """The most KV pages of one span."""
    drafts: int = 0
    """The most draft tokens that a drafter proposes and that one span verifies. 0 means no speculation."""
    yarn: Yarn | None = None
    """The YaRN options of `numerics`, resolved for the model's context. Only causal attention layers apply it."""
    host_experts: bool = False
    """Whether routed experts live in host memory, behind a cache on the GPU."""
    drafter: str | None = None
    """The kind of drafter that the last stage will hold."""
    fast_int8: bool = False
    """Whether W8A8 is so fast on these cards that it is used where neither `numerics` nor the file decides."""
    avoids_cublas: bool = False
    """Whether GEMMs take our own kernels wherever one serves, as no memory is left for loading cuBLAS."""

    @property
    def verified_tokens(self) -> int:
        """The most tokens in a verifying pass. `pass_tokens` is at least this."""
        return min(self.slots * (1 + self.drafts), MAX_VERIFIED_TOKENS) if self.drafts else 0


def check_kv_dtype(kv_dtype: str, head_size: int) -> None:
    """Refuse a format that cannot hold these heads."""
    if kv_dtype not in KV_DTYPES:
        raise NinferError(f"there is no KV format {kv_dtype!r}; --kv-dtype takes {', '.join(KV_DTYPES)}")
    if kv_dtype != "bf16" and head_size not in QUANTISED_HEAD_SIZES:
        sizes = ", ".join(map(str, QUANTISED_HEAD_SIZES))
        raise NinferError(
            f"{kv_dtype} KV takes heads of {sizes}, and this model's are {head_size}; use --kv-dtype bf16"
        )
