"""Sizes, patches and prompts against transformers: its PIL image processor, and for video its sampling, sizes, patches
and timestamps around torch's antialiased resize. The default tests hold figures that it gave.
"""

import itertools
import math
import zlib
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.media.clips import plan_image
from ninfer_cli.media.preprocessor import read_preprocessor
from ninfer_cli.media.sizing import image_grid, sample_frames, video_grid
from ninfer_cli.media.video import VideoInfo
from ninfer_cli.text.prompt.messages import parse_conversation
from tests.media.samples import GEOMETRY, filmed, frontend, part, pattern, png, recipe, saved, user
from tests.text.samples import quick

IMAGE_GRIDS = {(1080, 1920): (34, 60), (100, 37): (14, 5), (48, 4000): (2, 125), (6000, 8000): (110, 147)}
VIDEO_GRIDS = {(1080, 1920, 20): (26, 46), (720, 1280, 768): (4, 7), (20, 30, 5): (1, 2), (360, 640, 7): (11, 20)}
IMAGE_CHECKSUMS = {(256, 288): 2305676245, (75, 130): 2549336541}
"""CRC-32 of the bytes of `pixel_values`, for one size that is kept and one that is resized."""

IMAGE_SIZE = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
VIDEO_SIZE = {"shortest_edge": 4096, "longest_edge": 25_165_824}


def image_of(size, /, **file):
    [image_input] = plan_image(png(0, *size), recipe("image", **file)).decode()
    return image_input


def test_sizes_and_patches_are_those_that_transformers_gave():
    assert {size: image_grid(*size, recipe("image")) for size in IMAGE_GRIDS} == IMAGE_GRIDS
    assert {size: video_grid(*size, recipe("video")) for size in VIDEO_GRIDS} == VIDEO_GRIDS
    assert {size: zlib.crc32(image_of(size).patches) for size in IMAGE_CHECKSUMS} == IMAGE_CHECKSUMS


@quick
@given(
    short=st.integers(1, 4000), aspect=st.floats(1, 200), most=st.integers(64, 16_384), frames=st.integers(1, 99_999)
)
def test_nothing_takes_more_than_its_tokens_whichever_way_up(short, aspect, most, frames):
    long, image, video = int(short * aspect), recipe("image", most), recipe("video", most)
    assert 0 < math.prod(image_grid(short, long, image)) <= most
    assert image_grid(short, long, image) == image_grid(long, short, image)[::-1]
    count = len(sample_frames(VideoInfo(long, short, frames, 30, None), video)[0])
    assert 0 < math.prod(video_grid(short, long, count, video)) * math.ceil(count / 2) <= most
    assert video_grid(short, long, count, video) == video_grid(long, short, count, video)[::-1]


def test_the_digest_follows_pixels_shape_and_scaling():
    black = [np.zeros(shape, np.uint8) for shape in ((256, 512, 3), (512, 256, 3), (512, 256, 3))]
    black[2][-1, -1, -1] = 1
    digests = [next(plan_image(saved(one), recipe("image")).decode()).digest for one in black]
    digests += [image_of((256, 256), **file).digest for file in ({}, {"image_std": [1, 1, 1]}, {"do_normalize": False})]
    assert len(set(digests)) == 6
    assert next(plan_image(saved(black[0], "BMP"), recipe("image")).decode()).digest == digests[0]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"[]", "not an object"),
        (b"{", "not valid JSON"),
        (b'{"image_std": [0, 1, 1]}', "image_std"),
        (b'{"image_mean": [NaN, 1, 1]}', "image_mean"),
        (b'{"size": {"longest_edge": -1}}', "size"),
        (b'{"resample": 2}', "resample"),
        (b'{"patch_size": 14}', "not those of the vision tower"),
    ],
)
def test_an_unusable_preprocessor_file_is_named(data, complaint):
    with pytest.raises(NinferError, match=rf"preprocessor_config\.json.*{complaint}"):
        read_preprocessor(lambda name: data, "image", GEOMETRY, 64)


_KEYS = "size min_pixels max_pixels image_mean fps min_frames max_frames cap_pixels_per_frame max_video_tokens"
_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
_SIZES = st.dictionaries(st.sampled_from(list(IMAGE_SIZE)), _VALUES)


@quick
@given(st.dictionaries(st.sampled_from(_KEYS.split()), _VALUES | st.lists(_VALUES, max_size=3) | _SIZES, max_size=2))
def test_any_preprocessor_file_is_refused_or_keeps_to_the_tokens(file):
    try:
        read = recipe("video", 256, **file)
    except NinferError:
        return
    count = len(sample_frames(VideoInfo(640, 360, 9000, 30, None), read)[0])
    assert 0 < math.prod(video_grid(360, 640, count, read)) * math.ceil(count / 2) <= 256
    assert 0 < math.prod(image_grid(360, 640, read)) <= 256


@pytest.fixture(scope="module")
def oracle():
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    images = import_module("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    prompts = import_module("transformers.models.qwen3_vl.processing_qwen3_vl")
    videos = import_module("transformers.models.qwen3_vl.video_processing_qwen3_vl")

    def indices(frames, rate):
        usual = SimpleNamespace(fps=2, min_frames=4, max_frames=768)
        return videos.Qwen3VLVideoProcessor.sample_frames(usual, SimpleNamespace(total_num_frames=frames, fps=rate))

    return SimpleNamespace(torch=torch, images=images, videos=videos, prompts=prompts.Qwen3VLProcessor, indices=indices)


def scaled(image_inputs):
    rows = [
        (one.patches / 255 - np.array(one.mean)[:, None]) / np.array(one.deviation)[:, None] for one in image_inputs
    ]
    return np.concatenate([one.reshape(-1, 3 * 2 * 16 * 16) for one in rows])


@pytest.mark.slow
def test_sizes_and_frames_match_transformers(oracle):
    sides = [*np.random.default_rng(0).integers(32, 6000, 30).tolist(), 31, 48, 80, 1080, 1920]
    for size in [*itertools.product(sides, sides), *IMAGE_GRIDS]:
        theirs = oracle.images.smart_resize(*size, 32, *IMAGE_SIZE.values())
        assert image_grid(*size, recipe("image")) == (theirs[0] // 32, theirs[1] // 32)
    for *size, count in [*itertools.product([29, *sides[-8:]], sides[-8:], (2, 5, 7, 120, 768)), *VIDEO_GRIDS]:
        theirs = oracle.videos.smart_resize(count, *size, 2, 32, *VIDEO_SIZE.values())
        if theirs[0] * theirs[1] // 32**2 * math.ceil(count / 2) <= 16_384:
            assert video_grid(*size, count, recipe("video")) == (theirs[0] // 32, theirs[1] // 32)
    for frames, rate in itertools.product((2, 3, 47, 301, 90_000), (1, 24, 30_000 / 1001)):
        assert sample_frames(VideoInfo(1, 1, frames, rate, None), recipe("video"))[0] == list(
            oracle.indices(frames, rate)
        )


@pytest.mark.slow
@pytest.mark.parametrize("size", [*IMAGE_CHECKSUMS, (700, 333)])
def test_an_image_matches_transformers(oracle, size):
    file = {"size": IMAGE_SIZE | {"longest_edge": 200_000}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    processor = oracle.images.Qwen2VLImageProcessorPil(patch_size=16, **file)
    theirs, image_input = processor(images=[pattern(*size)], return_tensors="np"), image_of(size, **file)
    assert theirs["image_grid_thw"].tolist() == [[1, 2 * image_input.rows, 2 * image_input.columns]]
    assert np.abs(scaled([image_input]) - theirs["pixel_values"]).max() <= 1e-5
    raw = processor(images=[pattern(*size)], return_tensors="np", do_rescale=False, do_normalize=False)["pixel_values"]
    assert IMAGE_CHECKSUMS.get(size) in (None, zlib.crc32(raw.astype(np.uint8)))


@pytest.mark.slow
def test_a_video_and_its_prompt_match_transformers(oracle):
    frames, reader = [pattern(70, 110, at) for at in range(37)], frontend()
    prompt = reader.prepare(parse_conversation([user("See", part(filmed(frames), "video"), "it")]), Settings()).prompt

    indices = oracle.indices(37, 10)
    size = oracle.videos.smart_resize(len(indices), 70, 110, 2, 32, *VIDEO_SIZE.values())
    chosen = oracle.torch.from_numpy(np.stack(frames)[indices]).permute(0, 3, 1, 2)
    resized = oracle.torch.nn.functional.interpolate(chosen, size, mode="bicubic", antialias=True).contiguous()
    patches, *grid = oracle.videos.Qwen3VLVideoProcessor.patchify(None, resized[None], 16, 2, 2)
    ours = scaled(placed.image for placed in prompt.images)
    assert np.abs((ours + 1) * 127.5 - patches[0].numpy()).max() <= 2.001

    processor = object.__new__(oracle.prompts)
    processor.video_processor = SimpleNamespace(merge_size=2, temporal_patch_size=2)
    processor.video_token = "<|video_pad|>"
    processor.vision_start_token, processor.vision_end_token = "<|vision_start|>", "<|vision_end|>"
    inputs = {"video_grid_thw": np.array([grid]), "video_metadata": [SimpleNamespace(fps=10, frames_indices=indices)]}
    [expected], _ = processor.get_text_with_replacements(
        [prompt.text], videos_replacements=[processor.replace_video_token(inputs, 0)]
    )
    assert prompt.token_ids == reader.tokenizer.encode(expected)
