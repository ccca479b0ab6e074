"""The flags that place and size a model, which `run` and `serve` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ninfer_cli.cli.flags import common as options
from ninfer_cli.cli.flags import numerics as model_flags
from ninfer_cli.cli.flags.common import option

if TYPE_CHECKING:
    from ninfer_cli.engine.options import RuntimeOptions


@dataclass(frozen=True)
class Flags:
    """Use as `sizes: runtime_flags.Flags = runtime_flags.DEFAULTS`, under `with_flag_groups`."""

    backend: options.Backend = "auto"
    device: options.Device = 0
    devices: options.Devices = None
    stage_layers: options.StageLayers = None
    max_context: options.MaxContext = None
    kv_capacity: options.KvCapacity = None
    kv_headroom_mib: options.KvHeadroom = None
    prefill_chunk: options.PrefillChunk = None
    cuda_graph: options.CudaGraph = True
    kv_dtype: options.KvDtype = "bf16"
    prefill_a8: model_flags.PrefillA8 = None
    vision: options.Vision = False
    vision_residency: Annotated[
        Literal["resident", "overlay", "cpu"] | None,
        option("--vision-residency", "WHERE", "resident, or overlay to borrow the GPU's memory for each image."),
    ] = None
    vision_max_merged: Annotated[
        int | None, option("--vision-max-merged", "N", "The most tokens for an image or a video: 64 to 16384.")
    ] = None
    vision_cpu: Annotated[bool, typer.Option("--vision-cpu/--no-vision-cpu", hidden=True)] = False
    vision_offload: Annotated[Literal["on", "off"] | None, typer.Option("--vision-offload", hidden=True)] = None
    """NInfer's other spellings: `--vision --vision-residency cpu`, and `overlay` or `resident`."""
    device_profile: options.DeviceProfile = "auto"
    device_profile_path: options.DeviceProfilePath = None

    def __post_init__(self) -> None:
        if self.vision_cpu:
            object.__setattr__(self, "vision", True)
            object.__setattr__(self, "vision_residency", "cpu")
        elif self.vision_offload:
            object.__setattr__(self, "vision_residency", "overlay" if self.vision_offload == "on" else "resident")

    def chosen(self) -> "RuntimeOptions":
        from ninfer_cli.engine.options import RuntimeOptions, VisionOptions

        return RuntimeOptions.of(
            backend=self.backend,
            device=self.device,
            devices=options.whole_numbers("--devices", self.devices),
            stage_layers=options.whole_numbers("--stage-layers", self.stage_layers),
            max_context=self.max_context,
            kv_capacity=options.kv_capacity_tokens(self.kv_capacity),
            kv_headroom_mib=self.kv_headroom_mib,
            prefill_chunk=self.prefill_chunk,
            cuda_graph=self.cuda_graph,
            kv_dtype=self.kv_dtype,
            prefill_a8=self.prefill_a8,
            vision=VisionOptions.asked(self.vision, self.vision_residency, self.vision_max_merged),
            device_profile=self.device_profile,
            device_profile_path=self.device_profile_path,
        )


DEFAULTS = Flags()
