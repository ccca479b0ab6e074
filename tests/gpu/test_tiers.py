"""Which tier a card gets, and which toolchains it refuses."""

import pytest

from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.gpu.compile.nvrtc import INCLUDE_PATH, compile_kernel, compiler_options
from ninfer_cli.gpu.compile.toolchain import check_compiler, check_driver
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.driver import describe_card, open_driver
from ninfer_cli.gpu.tiers import TIERS
from tests.gpu.machine import Machine

pytestmark = pytest.mark.usefixtures("own_settings")

TO_CUDA_12 = "pip uninstall -y cupy-cuda13x nvidia-cublas && pip install '.[cuda12]'"
TO_CUDA_13_1 = "pip install '.[cuda13]' 'cuda-toolkit>=13.1'"


def card_of(monkeypatch, *machine):
    Machine(*machine).install(monkeypatch)
    return describe_card(open_driver(), 0)


@pytest.mark.parametrize(
    ("capability", "tier", "target"),
    [
        *((tier, tier, f"sm_{tier}") for tier in (70, 75, 80, 86, 89, 100)),
        (90, 90, "sm_90a"),
        (120, 120, "sm_120a"),
        (72, 70, "sm_72"),
        (87, 86, "sm_87"),
        (103, 100, "sm_103"),
        (121, 120, "sm_121"),
        (140, 120, "sm_140"),
    ],
)
def test_a_card_gets_the_nearest_tier_and_keeps_its_own_target_and_memory(monkeypatch, capability, tier, target):
    card = card_of(monkeypatch, capability, 163)
    assert (card.tier, card.has_bf16, card.pdl) == (tier, tier >= 80, tier >= 90)
    assert card.block_shared_bytes == 163 << 10
    assert f"--gpu-architecture={target}" in compiler_options(card.capability, card.tier)


@pytest.mark.parametrize(("tier", "shared_kib"), [(70, 96), (75, 64), (80, 163), (86, 99), (89, 99), (90, 227)])
def test_a_forced_tier_brings_its_limits(monkeypatch, tier, shared_kib):
    monkeypatch.setenv("NINFER_TIER", str(tier))
    card = card_of(monkeypatch, 90)
    assert (card.capability, card.tier, card.block_shared_bytes) == (90, tier, shared_kib << 10)
    assert (card.has_bf16, card.pdl) == (tier >= 80, tier >= 90)


def test_a_forced_tier_gives_no_more_than_the_card_has(monkeypatch):
    monkeypatch.setenv("NINFER_TIER", "80")
    assert card_of(monkeypatch, 86, 99).block_shared_bytes == 99 << 10


@pytest.mark.parametrize("value", ["90", "74", "turing", "7\n5"])
def test_a_tier_that_the_card_cannot_run_is_refused(monkeypatch, value):
    monkeypatch.setenv("NINFER_TIER", value)
    with pytest.raises(NinferError, match=r"^NINFER_TIER is .* 70, 75, 80, 86$") as caught:
        card_of(monkeypatch, 86)
    assert not isinstance(caught.value, NoGpuError), "that would fall back to the CPU"


@pytest.mark.parametrize("tier", [tier for tier in TIERS if tier <= 90])
def test_the_compiler_is_given_the_forced_tier(tmp_path, tier):
    (tmp_path / "probe.cu").write_text(
        'static_assert(OPERANDS_ARE_BF16 == BF16 && TIER_PDL == PDL); extern "C" __global__ void probe() {}'
    )
    kernel = Kernel.of("probe", 32, BF16=tier >= 80, PDL=tier >= 90)
    assert b"sm_90" in compile_kernel(kernel, 90, (tmp_path, *INCLUDE_PATH), tier=tier).cubin


@pytest.mark.parametrize(
    ("machine", "problem", "remedy"),
    [
        (Machine(61), "need sm_70 or newer", "sm_61"),
        (Machine(70), "cannot compile for sm_70", TO_CUDA_12),
        (Machine(120, compiler="12.9.86"), "sm_120a needs CUDA 13.1", f"cupy-cuda12x && {TO_CUDA_13_1}"),
        (Machine(120, compiler="13.0.88"), "sm_120a needs CUDA 13.1", f"run: {TO_CUDA_13_1}"),
        (Machine(121, compiler="13.0.88"), "sm_121 needs CUDA 13.1", TO_CUDA_13_1),
        (Machine(86, driver_cuda=12040), "driver is for CUDA 12.4", TO_CUDA_12),
        (Machine(120, driver_cuda=12080), "driver is for CUDA 12.8", "update it to 580 or newer"),
        (Machine(75, driver_cuda=11080, compiler="12.9.86"), "driver is for CUDA 11.8", "update it to 525 or newer"),
    ],
)
def test_a_toolchain_that_cannot_work_is_refused_with_one_that_would(monkeypatch, machine, problem, remedy):
    machine.install(monkeypatch)
    with pytest.raises(NoGpuError) as caught:
        CudaDevice(0)
    (line,) = str(caught.value).splitlines()
    assert problem in line
    assert line.endswith(remedy)


@pytest.mark.parametrize(
    ("capability", "compiler", "driver"),
    [
        (70, "12.9.86", 13000),
        (75, "13.0.88", 13000),
        (86, "12.9.86", 12000),
        (120, "13.1", 13000),
        (120, "13.10", 14000),
    ],
)
def test_a_toolchain_that_works_is_let_through(capability, compiler, driver):
    assert check_compiler(capability, compiler) is None
    assert check_driver(capability, driver, int(compiler[:2])) is None
