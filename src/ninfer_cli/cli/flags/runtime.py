"""The flags of every command that loads a model, and the `RuntimeOptions` that they make."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config.ninfer_compat import VisionAliases
from ninfer_cli.cli.flags.common import Device, option, path_option, switch
from ninfer_cli.cli.flags.speculation import SpeculationFlags
from ninfer_cli.cli.terminal.help import EVERYDAY, Heading

if TYPE_CHECKING:
    from ninfer_cli.engine.options import DevicePlacement, RuntimeOptions
    from ninfer_cli.ops.config import Numerics

CONTEXT_FLAGS = ("max_context", "kv_capacity")
VISION_DETAILS = ("vision_residency", "vision_max_merged", "mmproj", "vision_aliases")
"""A command that has no use for these fields names them in `flag_groups(without=)`."""
VISION = Heading("Images and video")


def kv_dtype_option(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="FORMAT", callback=_known_kv_dtype, help=help)


def _known_kv_dtype(name: str | None) -> str | None:
    """Refuse an unknown format while the flags are parsed, so that the error can name a config file's line."""
    from ninfer_cli.engine.options import KV_STAND_INS
    from ninfer_cli.ops.config import Numerics

    if name is not None:
        try:
            Numerics(KV_STAND_INS.get(name, name))
        except NinferError as error:
            raise typer.BadParameter(str(error)) from None
    return name


@dataclass(frozen=True)
class PlacementFlags:
    heading = Heading("GPUs and host memory")

    backend: Annotated[
        Literal["auto", "cuda", "cpu"],
        typer.Option("--backend", help="Where to run. auto takes the GPU if one is usable."),
    ] = "auto"
    device: Device = 0
    devices: Annotated[
        str | None, option("--devices", "N,N,...", "Spread the layers over these GPUs, in this order.")
    ] = None
    stage_layers: Annotated[
        str | None, option("--stage-layers", "N,N,...", "The layers of each of them. By default, by their free memory.")
    ] = None
    expert_residency: Annotated[
        str, option("--expert-residency", "auto|device|host", "Where experts live. auto: on the GPU if they fit.")
    ] = "auto"
    expert_cache_mib: Annotated[
        str | None, option("--expert-cache-mib", "N|auto", "GPU memory that caches experts. By default, what is spare.")
    ] = None
    expert_stream_tokens: Annotated[
        int | None, option("--expert-stream-tokens", "N", "Passes this wide stream all experts. By default, measured.")
    ] = None

    def chosen(self) -> "DevicePlacement":
        from ninfer_cli.engine.options import DevicePlacement

        devices, layers = _whole_numbers("--devices", self.devices), _whole_numbers("--stage-layers", self.stage_layers)
        cache_mib = _number_or_auto("--expert-cache-mib", self.expert_cache_mib, "a number of MiB", least=0)
        experts = (self.expert_residency, cache_mib, self.expert_stream_tokens)
        return DevicePlacement(self.backend, self.device, devices, layers, *experts)


@dataclass(frozen=True)
class NumericFlags:
    """Each field is the field of `Numerics` that has its name, except the `_q4` and `_q6` pairs."""

    heading = Heading("Precision and long contexts")

    kv_dtype: Annotated[
        str,
        kv_dtype_option(
            "--kv-dtype", "The KV cache, largest first: bf16, int8, fp8, rk8v4, k8v4, nvfp4, rk4v4, rk2v4-e8."
        ),
        EVERYDAY,
    ] = "bf16"
    rope_yarn: Annotated[
        bool, switch("rope-yarn", "Stretch positions with YaRN to a context past the model's own.")
    ] = False
    rope_yarn_factor: Annotated[
        float, option("--rope-yarn-factor", "X", "YaRN at this factor, 1 to 4, for any context.")
    ] = 1.0
    prefill_a8: Annotated[
        bool | None, switch("prefill-a8", "Prefill at 8 bits. By default, if the file allows it or the card gains.")
    ] = None
    prefill_a4: Annotated[
        bool, switch("prefill-a4", "Prefill long prompts as W4A4, for NVFP4 weights on sm_120. Untried on one.")
    ] = False
    mlp_a8_decode: Annotated[
        bool, switch("mlp-a8-decode", "Give the MLP 8-bit activations in steps of over 16 tokens.")
    ] = False
    gdn_state_fp16: Annotated[bool, switch("gdn-state-fp16", "Halve DeltaNet's state by keeping it in fp16.")] = False
    embedding_q4: Annotated[bool, switch("embedding-q4", "Load the embedding at 4 bits.")] = False
    embedding_q6: Annotated[bool, switch("embedding-q6", "Load the embedding at 6 bits.")] = False
    lm_head_q4: Annotated[bool, switch("lm-head-q4", "Load the output head at 4 bits.")] = False
    lm_head_q6: Annotated[bool, switch("lm-head-q6", "Load the output head at 6 bits.")] = False
    mtp_experts_q4: Annotated[bool, switch("mtp-experts-q4", "Load the MTP layer's experts at 4 bits.")] = False

    def chosen(self) -> "Numerics":
        from ninfer_cli.engine.options import served_kv_dtype
        from ninfer_cli.ops.config import Numerics

        values: dict[str, Any] = asdict(self) | {"kv_dtype": served_kv_dtype(self.kv_dtype)}
        for matrix in ("embedding", "lm_head"):
            q4, q6 = values.pop(f"{matrix}_q4"), values.pop(f"{matrix}_q6")
            values[f"{matrix}_bits"] = 4 if q4 else 6 if q6 else None
        return Numerics(**values)


@dataclass(frozen=True)
class RuntimeFlags:
    heading = Heading("Memory and speed")

    speculation: SpeculationFlags = SpeculationFlags()
    placement: PlacementFlags = PlacementFlags()
    max_context: Annotated[
        int | None,
        option("--max-context", "N", "Tokens of prompt and output together. By default, what fits."),
        EVERYDAY,
    ] = None
    kv_capacity: Annotated[str | None, option("--kv-capacity", "N|auto", "Tokens that the KV cache holds.")] = None
    kv_headroom_mib: Annotated[
        int | None,
        typer.Option("--kv-headroom-mib", "--vram-headroom-mib", metavar="N", help="Memory to leave free, in MiB."),
    ] = None
    prefill_chunk: Annotated[int | None, option("--prefill-chunk", "N", "Tokens in one pass of chunked prefill.")] = (
        None
    )
    cuda_graph: Annotated[bool, switch("cuda-graph", "Replay decode steps as CUDA graphs. On by default.")] = True
    numerics: NumericFlags = NumericFlags()
    vision: Annotated[bool, switch("vision", "Take images and video."), EVERYDAY] = False
    vision_residency: Annotated[
        Literal["resident", "overlay", "cpu"] | None,
        option("--vision-residency", "WHERE", "resident, or overlay to borrow the GPU's memory for each image."),
        VISION,
    ] = None
    vision_max_merged: Annotated[
        int | None, option("--vision-max-merged", "N", "The most tokens for an image or a video: 64 to 16384."), VISION
    ] = None
    mmproj: Annotated[
        Path | None,
        path_option("--mmproj", "FILE", "A GGUF model's vision tower, if not beside it. Implies --vision."),
        VISION,
    ] = None
    vision_aliases: VisionAliases = VisionAliases()
    device_profile: Annotated[
        Literal["auto", "off", "calibrate"],
        typer.Option("--device-profile", help="Use this card's autotuned kernel configs, ignore them, or tune again."),
    ] = "auto"
    device_profile_path: Annotated[
        Path | None, path_option("--device-profile-path", "FILE", "The file of autotuned kernel configs.")
    ] = None

    def chosen(self, default_spec: str = "auto") -> "RuntimeOptions":
        from ninfer_cli.engine.options import RuntimeOptions, VisionOptions

        vision, residency = self.vision_aliases.applied(self.vision, self.vision_residency)
        return RuntimeOptions(
            placement=self.placement.chosen(),
            numerics=self.numerics.chosen(),
            max_context=self.max_context,
            kv_capacity=_number_or_auto("--kv-capacity", self.kv_capacity, "a positive number of tokens", least=1),
            kv_headroom_mib=self.kv_headroom_mib,
            prefill_chunk=self.prefill_chunk,
            cuda_graph=self.cuda_graph,
            device_profile=self.device_profile,
            device_profile_path=self.device_profile_path,
            speculation=self.speculation.chosen(default_spec),
            vision=VisionOptions.asked(vision, residency, self.vision_max_merged, self.mmproj),
        )


def _number_or_auto(flag: str, value: str | None, wanted: str, least: int) -> int | None:
    if value is None or value == "auto":
        return None
    if not (_is_whole(value) and int(value) >= least):
        raise NinferError(f"{flag} takes {wanted} or auto, not {value!r}")
    return int(value)


def _whole_numbers(flag: str, value: str | None) -> tuple[int, ...]:
    if value is None:
        return ()
    words = [word.strip() for word in value.split(",")]
    if not all(map(_is_whole, words)):
        raise NinferError(f"{flag} takes whole numbers with commas between them, not {value!r}")
    return tuple(map(int, words))


def _is_whole(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 20
