"""The kernels of real models compile for each card that users have, and fit it. No GPU is needed."""

import re
from functools import cache
from itertools import product

import pytest

from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.gpu.compile.nvrtc import check_target, compile_kernel
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.tiers import TIERS
from ninfer_cli.ops.batch import MAX_DRAFTS
from ninfer_cli.ops.config import KV_DTYPES, BackendConfig
from ninfer_cli.ops.cuda.attention.codecs import CODECS
from ninfer_cli.ops.cuda.gemm.scaled import INT8, w8a8_codec
from ninfer_cli.ops.cuda.gemm.transforms import PERMUTE
from ninfer_cli.ops.cuda.peaks import measure_peaks
from ninfer_cli.ops.cuda.weights.decoders import DECODERS
from ninfer_cli.ops.cuda.weights.layout import MatrixShape, Segment
from tests.golden.families import CHECKPOINTS
from tests.kernels.names import FILES, FP4_ROUTE
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.dry_models import qwen3_moe, qwen_27b, smollm2, start_dry
from tests.support.backends import backend_config
from tests.support.ptxas import spill_bytes
from tests.support.random_models import random_artifact

CARDS = {tier: card(usual.sm_count, usual.block_shared_bytes >> 10, tier) for tier, usual in TIERS.items()}
HOT = {
    "gemm_mma",
    "gemm_grouped",
    "weights_dequantise",
    "attention_flash",
    "attention_flash_decode",
    "attention_flash_wgmma",
    "delta_step",
    "delta_scan",
}
HOT |= {"attention_expand_latent"}
HOT |= {"attention_flash_wide", "gemm_batched", "moe_up", "moe_down", "fp4_gemm", "gemm_wgmma", "gemm_grouped_wgmma"}
AMPERE_ROUTE = {"gemm_swiglu", "inputs_int8"}
"""The files around bf16 cuBLAS and the integer GEMMs, which cards without bf16 do not have."""
HOPPER_ROUTE = {"attention_flash_wgmma", "gemm_wgmma", "gemm_swizzle", "gemm_splitk_reduce", "gemm_splitk_residual"}
HOPPER_ROUTE |= {"gemm_grouped_wgmma"}
SWITCHES = ("CACHED", "BIASED", "HAS_SHARED", "PAIRED", "GATHERS", "SINKS", "ROTATED", "Activation", "SIGMOID")
MAX_THREADS = 1024
SHARDS = 4
"""So that several test processes can share the work."""


@cache
def kernels_of(capability, model, *arguments):
    device = DryDevice(CARDS[capability])
    start_dry(device, model(*arguments), BackendConfig(2048, 4, 248_077 if model is qwen_27b else 49_152))
    return list(device.loaded)


@cache
def drafting_kernels(capability):
    device = DryDevice(CARDS[capability])
    for drafter in ("mtp", "dflash", "dflash2"):
        device.allocated = 0
        start_dry(
            device, qwen_27b(drafters=(drafter,)), BackendConfig(2048, 4, 248_077, drafts=MAX_DRAFTS), drafter=drafter
        )
    return list(device.loaded)


@cache
def benchmark_kernels():
    device = DryDevice(CARDS[90])
    measure_peaks(device)
    return list(device.launched)


@cache
def other_kernels(capability):
    """Mixtures, vision, 8-bit prefill, rotation, each KV format and each weight format."""
    device = DryDevice(CARDS[capability])

    def start(artifact, pass_tokens=64, tokenizer_size=248_077, **limits):
        device.allocated = 0
        start_dry(device, artifact, backend_config(pass_tokens, 1, tokenizer_size, **limits))

    start(synthetic_artifact("qwen36-35b-a3b", layers=1, vision=True), 2048)
    start(synthetic_artifact("qwen36-35b-a3b", layers=1), 2048, host_experts=True)
    for name in ("gpt-oss-20b", "gemma4-26b-a4b", "glm47-flash"):
        start(synthetic_artifact(f"{name}-gguf", layers=2), 2048, 150_000)
    start(qwen3_moe(), 2048, 151_669)
    start(random_artifact(artifact_config(CHECKPOINTS["qwen2"])), tokenizer_size=300)
    start(synthetic_artifact("bonsai2-27b", layers=1), 2048, prefill_a8=True, gdn_state_fp16=True)
    start(synthetic_artifact("qwen38-27b", layers=1), mlp_a8_decode=True)
    start(smollm2("q4"), 2048, 49_152, prefill_a8=True)
    start(smollm2("q4"), mlp_a8_decode=True, tokenizer_size=49_152)
    for name in ("qwen38-27b-gguf", "qwen38-27b-nvfp4"):
        start(synthetic_artifact(name, layers=1))
    if capability == 120:
        start(synthetic_artifact("qwen38-27b-nvfp4", layers=1), 2048, prefill_a4=True)
    for kv_dtype in KV_DTYPES:
        start(qwen_27b(), 512, kv_dtype=kv_dtype)
    every_format = MatrixShape(256, tuple(Segment(format, 1) for format in DECODERS))
    return [*device.loaded, PERMUTE, Kernel.of("residual/embed", 256, Weights=every_format.type_name)]


def usual_kernels(capability):
    plain = [*kernels_of(capability, qwen_27b), *kernels_of(capability, smollm2)]
    return plain + drafting_kernels(capability) + benchmark_kernels()


def all_kernels(capability):
    others = [*kernels_of(capability, qwen_27b, "qwen36-27b"), *kernels_of(capability, smollm2, "q4")]
    return usual_kernels(capability) + others + other_kernels(capability)


def features(kernel):
    """Its file, its switches, the formats that it reads, the codes that it multiplies as integers, and whether it is
    a wide block that decodes ternary weights to floats with half the registers, which are few for Volta."""
    source = kernel.source()
    formats = [(kernel.name, name) for name in DECODERS.values() if f"Segment<{name}," in source]
    codecs = [(kernel.name, name) for name, codec in CODECS.items() if codec.parameter in source]
    integers = [("integers", bits) for bits in re.findall(r"Segment<\S+(?:, \d+){4}, ([1-8])>", source)]
    values = dict(kernel.parameters)
    operands = [(kernel.name, values["Codec"])] if "Codec" in values else []
    halved = (values.get("TILE_M"), values.get("BLOCKS_PER_SM")) == (32, 2)
    tight = ["tight"] if halved and "T2," in source and not integers else []
    return {
        kernel.name,
        *codecs,
        *operands,
        *integers,
        *tight,
        *((kernel.name, name, values[name]) for name in SWITCHES if name in values),
        *(formats if kernel.name in ("gemm_mma", "residual_embed") else ()),
    }


def covering_set(capability):
    """For each feature, the kernel with the most shared memory, which tends to have the most registers too."""
    chosen = {}
    for kernel in sorted(all_kernels(capability), key=lambda kernel: (-kernel.shared_bytes, -len(features(kernel)))):
        for feature in features(kernel):
            chosen.setdefault(feature, kernel)
    unused = set() if CARDS[capability].has_bf16 else AMPERE_ROUTE
    unused = unused if capability == 90 else unused | HOPPER_ROUTE
    unused = unused if w8a8_codec(CARDS[capability]) is INT8 else unused | {"scaled_smooth"}
    unused = unused if capability == 120 else unused | FP4_ROUTE
    assert (
        chosen.keys()
        >= {*FILES, *product(["residual_embed"], DECODERS.values()), *product(["attention_flash_decode"], CODECS)}
        - unused
    )
    return list(dict.fromkeys(chosen.values()))


def assert_compile_without_spills(kernels, capability):
    compiled = {kernel: compile_kernel(kernel, capability) for kernel in kernels}
    spills = [
        f"{spill_bytes(result)} bytes in {kernel}"
        for kernel, result in compiled.items()
        if kernel.name in HOT and spill_bytes(result)
    ]
    assert not spills, "\n".join(spills)


@pytest.mark.slow
def test_every_file_is_used_by_a_real_model_or_the_benchmark():
    assert sorted({kernel.name for kernel in (*all_kernels(90), *other_kernels(120))}) == FILES
    assert set(FILES) >= HOT


@pytest.mark.all_targets
@pytest.mark.parametrize("capability", CARDS)
def test_every_schedule_fits_its_card(capability):
    for kernel in all_kernels(capability):
        assert kernel.shared_bytes <= CARDS[capability].block_shared_bytes, kernel
        assert kernel.threads <= MAX_THREADS, kernel


@pytest.mark.all_targets
@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_usual_kernels_compile_for_sm_90(shard):
    kernels = list(dict.fromkeys(usual_kernels(90)))
    assert_compile_without_spills(kernels[shard::SHARDS], 90)


@pytest.mark.all_targets
@pytest.mark.parametrize("capability", TIERS, ids="sm_{}".format)
def test_each_file_and_format_compiles_for_each_card(capability):
    if capability in (70, 120):  # no one version of NVRTC serves both, so .ci/run installs two in turn
        try:
            check_target(capability)
        except NoGpuError as error:
            pytest.skip(str(error))
    assert_compile_without_spills(covering_set(capability), capability)
