"""A model's settings for preparing images and video, from its two preprocessor files."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ninfer_cli.base.image import CHANNELS
from ninfer_cli.text.prompt.attachments import Kind
from ninfer_cli.text.tokens.tokenizer import DOWNLOAD_AGAIN, Resources, json_resource, unusable

FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
_ADVICE = f"{DOWNLOAD_AGAIN}, or leave out --vision"
_QWEN_PIXELS = {"image": (65_536, 16_777_216), "video": (4096, 25_165_824)}
"""The (min, max) pixels in Qwen3.5's own files, which are the defaults."""

Count = Annotated[int, Field(ge=1, le=1 << 40)]
Frames = Annotated[int, Field(ge=1, le=1 << 16)]
Mean = Annotated[float, Field(ge=-1e3, le=1e3)]
Deviation = Annotated[float, Field(ge=1e-3, le=1e3)]


@dataclass(frozen=True)
class PatchGeometry:
    """The size of a vision token: pixels along a patch, frames in a patch, and patches along a token."""

    patch_size: int
    frames: int
    merge: int

    @property
    def side(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.merge


@dataclass(frozen=True)
class PreprocessorConfig:
    geometry: PatchGeometry
    max_tokens: int
    min_pixels: int
    max_pixels: int
    """For a video, `min_pixels` and `max_pixels` count all its sampled frames."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rate: float
    min_frames: int
    max_frames: int
    frame_tokens: int | None
    """The most tokens for one frame of a video, if there is such a limit."""


class _Size(BaseModel):
    shortest_edge: Count | None = None
    longest_edge: Count | None = None
    """Despite their names, these are areas."""


class _File(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    size: _Size = _Size()
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    patch_size: int | None = None
    temporal_patch_size: int | None = None
    merge_size: int | None = None
    do_normalize: bool = True
    image_mean: list[Mean] = Field([0.5] * CHANNELS, min_length=CHANNELS, max_length=CHANNELS)
    image_std: list[Deviation] = Field([0.5] * CHANNELS, min_length=CHANNELS, max_length=CHANNELS)
    do_resize: Literal[True] = True
    resample: Literal[3] = 3
    """3 is Pillow's number for bicubic."""
    do_rescale: Literal[True] = True
    rescale_factor: float = Field(1 / 255, gt=1 / 255.1, lt=1 / 254.9)
    fps: float = Field(2, gt=0, le=1000)
    min_frames: Frames = 4
    max_frames: Frames = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: Count = 768


def read_preprocessor(resources: Resources, kind: Kind, geometry: PatchGeometry, max_tokens: int) -> PreprocessorConfig:
    document = json_resource(resources, FILES[kind], _ADVICE)
    try:
        file = _File.model_validate({key: value for key, value in document.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise unusable(FILES[kind], f"{problem['loc'][0]}: {problem['msg']}", _ADVICE) from None
    stated = file.patch_size, file.temporal_patch_size, file.merge_size
    for theirs, ours in zip(stated, (geometry.patch_size, geometry.frames, geometry.merge), strict=True):
        if theirs not in (None, ours):
            raise unusable(FILES[kind], "its patches are not those of the vision tower", _ADVICE)
    return PreprocessorConfig(
        geometry,
        max_tokens,
        min_pixels=file.min_pixels or file.size.shortest_edge or _QWEN_PIXELS[kind][0],
        max_pixels=file.max_pixels or file.size.longest_edge or _QWEN_PIXELS[kind][1],
        mean=tuple(file.image_mean) if file.do_normalize else (0.0,) * CHANNELS,
        deviation=tuple(file.image_std) if file.do_normalize else (1.0,) * CHANNELS,
        rate=file.fps,
        min_frames=file.min_frames,
        max_frames=file.max_frames,
        frame_tokens=file.max_video_tokens if file.cap_pixels_per_frame else None,
    )
