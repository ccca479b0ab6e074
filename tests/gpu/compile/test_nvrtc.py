"""NVRTC and the cubin cache. None of it needs a GPU."""

import errno
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.base.progress import silent
from ninfer_cli.gpu.compile import cache as kernel_cache
from ninfer_cli.gpu.compile import nvrtc as compiler
from ninfer_cli.gpu.compile.cache import KernelCache
from ninfer_cli.gpu.compile.nvrtc import INCLUDE_PATH, CompileError, SourceTree, compile_kernel, compiler_version
from ninfer_cli.gpu.compile.worker import Worker
from ninfer_cli.gpu.device import KERNEL_FOLDER, Kernel
from tests.support.ptxas import registers, spill_bytes

SOURCES = {
    "fill.cu": """
        #include "parts/outer.cuh"
        extern "C" __global__ void fill(int* out) { out[threadIdx.x] = offset() + VALUE; }""",
    "parts/outer.cuh": '#pragma once\n#include "inner.cuh"\n',
    "parts/inner.cuh": '#pragma once\n#include "../parts/outer.cuh"\nint offset() { return 1; }\n',
    "other.cu": 'extern "C" __global__ void other(int* out) { *out = 2; }',
    "broken.cu": 'extern "C" __global__ void broken() { undeclared(); }',
    "misnamed.cu": 'extern "C" __global__ void another_name() {}',
    "crowded.cu": """
        extern "C" __global__ void __launch_bounds__(THREADS, 2) crowded(volatile float* data) {
          float values[COUNT];
          #pragma unroll
          for (int i = 0; i < COUNT; ++i) values[i] = data[i];
          #pragma unroll
          for (int i = 0; i < COUNT; ++i) data[i] = values[COUNT - 1 - i];
        }""",
}
FILL = Kernel.of("fill", 32, VALUE=1)
OTHER = Kernel.of("other", 32)
ELF = b"\x7fELF"

FETCH_SCRIPT = """
import sys
from pathlib import Path
from ninfer_cli.gpu.compile.nvrtc import INCLUDE_PATH
from ninfer_cli.gpu.device import Kernel
from ninfer_cli.gpu.compile.cache import KernelCache

folder, sources, count = sys.argv[1:]
kernels = [Kernel.of("fill", 32, VALUE=value) for value in range(int(count))]
try:
    cache = KernelCache(80, Path(folder), (Path(sources), *INCLUDE_PATH))
    cache.fetch(kernels, lambda stage, done, total, unit: print(done, flush=True))
except KeyboardInterrupt:
    sys.exit(130)
print("loaded NVRTC:", "cuda.bindings.nvrtc" in sys.modules)
"""


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "my sources é"
    for name, text in SOURCES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def include_path(sources):
    return (sources, *INCLUDE_PATH)


@pytest.fixture
def cache(tmp_path, include_path, monkeypatch):
    """It compiles in this process, which is quicker than starting a worker."""
    monkeypatch.setattr(Worker, "compile", lambda worker, *request: compile_kernel(*request).cubin)
    with closing(KernelCache(80, tmp_path / "cache", include_path)) as cache:
        yield cache


def compilations(cache, *kernels):
    """How many of the kernels a fetch has to compile."""
    totals = [0]
    cubins = cache.fetch(kernels, lambda stage, done, total, unit: totals.append(total))
    assert all(cubins[kernel].startswith(ELF) for kernel in kernels)
    return totals[-1]


def start_fetch(cache, sources, count):
    command = [sys.executable, "-c", FETCH_SCRIPT, cache.folder, sources, str(count)]
    environment = os.environ | {"PYTHONPATH": str(KERNEL_FOLDER.parents[1])}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_a_kernel_compiles_for_the_target_asked_for(include_path, capability):
    compiled = compile_kernel(FILL, capability, include_path)
    assert compiled.cubin.startswith(ELF)
    assert f"sm_{capability}".encode() in compiled.cubin
    assert 0 < registers(compiled) < 32
    assert spill_bytes(compiled) == 0


def test_spills_are_reported(include_path):
    compiled = compile_kernel(Kernel.of("crowded", 1024, COUNT=64), 80, include_path)
    assert registers(compiled) == 32
    assert spill_bytes(compiled) >= 32 * 4


def test_headers_in_the_working_folder_are_ignored(include_path, tmp_path, monkeypatch):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/prelude.cuh").write_text("#error the wrong prelude\n")
    monkeypatch.chdir(tmp_path)
    assert compile_kernel(FILL, 80, include_path).cubin.startswith(ELF)


@pytest.mark.parametrize(
    ("name", "message"),
    [("broken", r'broken.cu\(1\): error: identifier "undeclared"'), ("misnamed", "no .* kernel called misnamed")],
)
def test_a_failure_carries_the_log(cache, name, message):
    with pytest.raises(CompileError, match=message):
        cache.fetch([FILL, Kernel.of(name, 32)], silent)
    assert not list(cache.folder.glob(f"{name}*"))


@pytest.mark.parametrize(("capability", "message"), [(61, "need sm_70 or newer"), (990, "cannot compile for sm_990")])
def test_an_unsupported_target_is_one_line(capability, message):
    with pytest.raises(NoGpuError, match=message):
        compile_kernel(FILL, capability)


def test_missing_bindings_name_the_install_line(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(NoGpuError, match=re.escape("pip install '.[cuda13]'")):
        cache.fetch([FILL], silent)


def test_a_missing_library_names_the_install_line(monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def fail():
        raise DynamicLibNotFoundError("libnvrtc.so")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", fail)
    with pytest.raises(NoGpuError, match="pip install"):
        compile_kernel(FILL, 80)


def test_without_a_wheel_the_library_gives_the_version(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    major_and_minor = ".".join(compiler_version().split(".")[:2])
    monkeypatch.setattr(importlib.metadata, "version", absent)
    assert compiler_version.__wrapped__() == major_and_minor


def test_the_library_is_that_of_the_wheel_that_keys_the_cache():
    """With the wheels of CUDA 12 and 13 both installed, the bindings alone would take the newer."""
    _, major, minor = compiler._nvrtc().nvrtcVersion()
    assert compiler_version().startswith(f"{major}.{minor}")


def test_a_digest_does_not_depend_on_where_the_sources_are(sources, include_path, tmp_path):
    moved = shutil.copytree(sources, tmp_path / "moved")
    assert SourceTree((moved, *INCLUDE_PATH)).digest(FILL.source()) == SourceTree(include_path).digest(FILL.source())


def test_the_folder_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("NINFER_KERNEL_CACHE", raising=False)
    assert KernelCache(80).folder == tmp_path / "ninfer" / "kernels"
    monkeypatch.setenv("NINFER_KERNEL_CACHE", str(tmp_path / "elsewhere"))
    assert KernelCache(80).folder == tmp_path / "elsewhere"


def test_progress_is_shown_only_while_compiling(cache):
    reports = []
    cold = cache.fetch([FILL, OTHER, FILL], lambda stage, done, total, unit: reports.append((done, total)))
    warm = cache.fetch([FILL, OTHER], lambda stage, done, total, unit: reports.append((done, total)))
    assert reports == [(0, 2), (1, 2), (2, 2)]
    assert warm == cold
    assert cold[FILL] != cold[OTHER]


def test_editing_a_header_recompiles_only_the_kernels_that_include_it(cache, sources):
    before = cache.fetch([FILL, OTHER], silent)
    (sources / "parts/inner.cuh").write_text("int offset() { return 5; }\n")
    assert compilations(cache, OTHER) == 0
    assert cache.fetch([FILL], silent)[FILL] != before[FILL]


def test_parameters_target_tier_options_and_compiler_are_in_the_key(cache, include_path, monkeypatch):
    assert compilations(cache, FILL) == 1
    assert compilations(cache, Kernel.of("fill", 32, VALUE=2)) == 1
    assert compilations(KernelCache(90, cache.folder, include_path), FILL) == 1
    for tier in (75, 80, 86):
        assert compilations(KernelCache(90, cache.folder, include_path, tier), FILL) == 1
    monkeypatch.setattr(kernel_cache, "compiler_version", lambda: "99.0")
    assert compilations(cache, FILL) == 1
    monkeypatch.setattr(kernel_cache, "compiler_options", lambda *target: (*compiler.compiler_options(*target), "-G"))
    assert compilations(cache, FILL) == 1


def test_a_source_edited_during_a_fetch_is_not_cached_under_its_old_key(cache, sources, monkeypatch):
    def compile_edited(worker, *request):
        (sources / "parts/inner.cuh").write_text("int offset() { return 5; }\n")
        return compile_kernel(*request).cubin

    monkeypatch.setattr(Worker, "compile", compile_edited)
    cache.fetch([FILL], silent)
    (sources / "parts/inner.cuh").write_text(SOURCES["parts/inner.cuh"])
    assert compilations(cache, FILL) == 1


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data, other: b"", id="empty"),
        pytest.param(lambda data, other: data[:-1], id="cut"),
        pytest.param(lambda data, other: data[:-1] + bytes([data[-1] ^ 1]), id="flipped bit"),
        pytest.param(lambda data, other: data.replace(b"cubin 1", b"cubin 0", 1), id="other version"),
        pytest.param(lambda data, other: other, id="other kernel"),
    ],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    good = cache.fetch([FILL, OTHER], silent)
    entry, other = sorted(cache.folder.iterdir())
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert compilations(cache, FILL, OTHER) == 1
    assert compilations(cache, FILL, OTHER) == 0
    assert cache.fetch([FILL, OTHER], silent) == good


def test_a_folder_that_cannot_be_made_is_one_warning(cache, caplog):
    cache.folder.write_text("a file is in the way")
    assert compilations(cache, FILL, OTHER) == 2
    assert compilations(cache, FILL) == 1
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("ninfer", "WARNING")
    assert "NINFER_KERNEL_CACHE" in record.message


def test_a_full_disk_is_one_warning_and_leaves_no_file(cache, caplog, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert compilations(cache, FILL, OTHER) == 2
    (message,) = caplog.messages
    assert "No space left on device" in message
    assert not list(cache.folder.iterdir())


def test_rival_processes_fill_one_cache_that_is_then_read_without_nvrtc(cache, sources):
    for process in [start_fetch(cache, sources, 8) for _ in range(2)]:
        output, _ = process.communicate()
        assert process.returncode == 0, output
    assert len(list(cache.folder.iterdir())) == 8
    assert start_fetch(cache, sources, 8).communicate()[0] == "loaded NVRTC: False\n"


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_stopped_fetch_drops_its_queue_and_keeps_what_was_finished(cache, sources, stop, status):
    count = 2000
    with start_fetch(cache, sources, count) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["0\n", "1\n"]
        process.send_signal(stop)
        assert "Traceback" not in process.stdout.read()
    assert process.returncode == status
    entries = list(cache.folder.glob("fill-*"))
    assert 1 <= len(entries) < count
    assert all(kernel_cache._read(entry) for entry in entries)


def test_every_macro_that_a_kernel_tests_is_defined():
    """The preprocessor takes an unknown one for 0, which would silently leave out the PDL waits."""
    sources = "".join(path.read_text() for path in KERNEL_FOLDER.rglob("*.cu*"))
    tested = set(re.findall(r"^#\s*(?:el)?if (\w+)", sources, re.MULTILINE))
    assert tested == set(re.findall(r"-D(\w+)=", " ".join(compiler.compiler_options(90, 90))))
