"""Which quant a name without a tag gets."""

import json
from contextlib import nullcontext

import pytest

from ninfer_cli.artifact.hub.choice import Budget, choose
from ninfer_cli.artifact.hub.quants import SourceFile, quants_of
from ninfer_cli.artifact.hub.resolve import find
from ninfer_cli.artifact.summary import bound_totals
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.load.budget import needs_of
from ninfer_cli.engine.options import RuntimeOptions
from tests.engine.load.host import Host

SIZES = {"IQ1_S": 6, "Q2_K": 10, "Q3_K_M": 13, "IQ4_XS": 15, "Q4_K_M": 17, "Q5_K_M": 20, "Q8_0": 29, "BF16": 54}


def chosen(whole=None, tight=None, unreadable=(), sidecars=(), sizes=SIZES):
    """The tag, the reason and the headers read, on a card with room for `whole` bytes, or `tight` at a cost."""
    files = [SourceFile(f"m-{tag}.gguf", "", size, None) for tag, size in sizes.items()]
    read = []

    def preview(quant):
        read.append(quant.tags[0])
        if quant.tags[0] in unreadable:
            raise NinferError(f"{quant.tags[0]} is odd")
        return nullcontext(quant.bytes)

    def measure(opened, beside):
        size, taken = opened.enter_result, sum(beside.values())
        return whole and Budget((whole - taken) / size, ((tight or whole) - taken) / size, "at a cost")

    quants = quants_of([*files, SourceFile("mmproj.gguf", "", 2, None)])
    quant, reason = choose(quants, preview, measure, sidecars)
    return quant.tags[0], reason, read


@pytest.mark.parametrize(
    ("whole", "tight", "tag", "reason", "read"),
    [
        (80, 80, "Q8_0", "the best that fits the GPU", ["Q8_0"]),
        (21, 80, "Q5_K_M", "the best that fits the GPU", ["Q8_0", "Q5_K_M"]),
        (19.9, 80, "Q4_K_M", "the best that fits the GPU", ["Q8_0", "Q5_K_M", "Q4_K_M"]),
        (11, 80, "Q4_K_M", "which fits the GPU at a cost", ["Q8_0", "Q2_K", "Q4_K_M"]),
        (11, 12, "Q2_K", "the best that fits the GPU", ["Q8_0", "Q2_K", "Q4_K_M"]),
        (2, 3, "IQ1_S", "the smallest, as none fits the GPU", ["Q8_0", "Q4_K_M", "IQ1_S"]),
    ],
)
def test_the_largest_that_fits_is_found_from_few_headers(whole, tight, tag, reason, read):
    assert chosen(whole, tight) == (tag, reason, read)


def test_sidecars_count_only_if_they_are_asked_for():
    assert (chosen(21)[0], chosen(21, sidecars=["mmproj"])[0]) == ("Q5_K_M", "Q4_K_M")


def test_without_a_gpu_it_is_the_one_that_llama_cpp_takes():
    assert chosen()[0] == "Q4_K_M"
    assert chosen(sizes={"Q2_K": 1, "Q8_0": 2, "F16": 3})[0] == "Q8_0"
    assert chosen(sizes={"Q2_K": 1, "Q4_0": 2, "F16": 3})[0] == "Q4_0"


def test_a_few_unreadable_quants_are_passed_over_but_not_all():
    assert chosen(80, unreadable=["Q8_0"])[0] == "Q5_K_M"
    with pytest.raises(NinferError, match="Q8_0 is odd"):
        chosen(80, unreadable=SIZES)
    with pytest.raises(NinferError, match="Q8_0 is odd"):
        chosen(80, unreadable=SIZES, sizes={"Q2_K": 1, "Q8_0": 2})


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Gives a folder with an official model's config, and a hole of the size of its weights."""
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path / "models"))

    def folder_of(name):
        artifact = synthetic_artifact(name)
        (tmp_path / "config.json").write_text(json.dumps(dict(artifact.config())))
        with (tmp_path / "model.safetensors").open("wb") as file:
            file.truncate(2 * bound_totals(artifact.directory, "text/")["values"])
        return tmp_path

    return folder_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gib", "recipe", "reason"),
    [
        ("qwen38-27b", 48, "q8", "the best that fits the GPU"),
        ("qwen38-27b", 24, "groupwise-int", "the best that fits the GPU"),
        ("qwen38-27b", 16, "q4", "with a shorter context"),
        ("qwen38-27b", 8, "q4", "as none fits the GPU"),
        ("qwen36-35b-a3b", 24, "groupwise-int", "the best that fits the GPU"),
        ("qwen36-35b-a3b", 8, "groupwise-int", "with its experts in host memory"),
    ],
)
def test_the_choice_agrees_with_the_plan_of_the_start(ninfer, checkpoint, name, gib, recipe, reason):
    code, out, err = ninfer.run("inspect", checkpoint(name), "--gpu-gib", gib, "--json")
    summary = json.loads(out)
    assert (code, summary["provenance"]["recipe"]) == (0, recipe)
    assert err.endswith(f"{reason}\n")
    fit = summary["fit"]
    assert bool(fit["offloaded"]["streamed"]) == ("none" in reason)
    assert bool(fit["offloaded"]["experts"]) == ("experts" in reason)
    assert 8192 <= fit["context"] < 32_768 if "shorter" in reason else fit["context"] >= 32_768


@pytest.mark.slow
@pytest.mark.parametrize(("host_gib", "recipe"), [(32, "groupwise-int"), (17.8, "q4")])
def test_on_this_card_experts_must_fit_the_host(checkpoint, monkeypatch, host_gib, recipe):
    Host(driver_free=7 * GIB, available=int(host_gib * GIB)).install(monkeypatch)
    assert find(checkpoint("qwen36-35b-a3b"), needs_of(RuntimeOptions())).quant.recipe == recipe
