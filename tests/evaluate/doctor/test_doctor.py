"""`ninfer doctor`, with the emulator as its GPU."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from ninfer_cli.artifact.convert.recipes import Recipe
from ninfer_cli.artifact.families.vision import OFFICIAL_SIZES
from ninfer_cli.artifact.quant.formats import T2
from ninfer_cli.artifact.synthetic import config_27b, config_35b
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.evaluate.doctor import errors as self_check_errors
from ninfer_cli.evaluate.doctor import run as self_check
from ninfer_cli.evaluate.doctor.report import findings_text
from ninfer_cli.evaluate.doctor.run import perplexity
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.compile.cache import default_folder
from ninfer_cli.gpu.device import KERNEL_FOLDER
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.golden.models import CONFIGS
from tests.gpu.cards import LazyDevice, emulated_card
from tests.gpu.machine import Machine, remove_driver
from tests.support import far_text
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.far_gguf import write_gguf
from tests.support.random_models import random_artifact

pytestmark = pytest.mark.usefixtures("own_settings")

QUICK = ("--device-profile", "off", "--prefill-chunk", "7")
RANDOM_PERPLEXITY = 1e6
"""More than random weights score."""


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Makes the emulator the machine's GPU. Calling it puts a mistake in one of its kernels."""
    sources = None
    Machine(80).install(monkeypatch)
    monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: LazyDevice(emulated_card(80), 1 << 30, sources))
    monkeypatch.setattr(self_check, "PASS_TOKENS", (self_check.PASS_TOKENS[0], 7, 1, 1))
    monkeypatch.setattr(self_check, "PASSAGE_TOKENS", 8)
    monkeypatch.setattr(self_check, "ABSURD_PERPLEXITY", RANDOM_PERPLEXITY)
    monkeypatch.setattr(self_check_errors, "BLOCK_VALUES", 100 * 128)

    def plant(name, pattern, wrong):
        nonlocal sources
        text, count = re.subn(pattern, wrong, (KERNEL_FOLDER / name).read_text())
        assert count, f"{name} no longer has {pattern}"
        sources = tmp_path / "planted"
        shutil.copytree(KERNEL_FOLDER, sources)  # A header is first sought beside the file that includes it.
        (sources / name).write_text(text)

    return plant


def headings(out):
    return dict(re.findall(r"^(\S+(?: on)?) +(.*)$", out, re.MULTILINE))


def mismatches(out):
    return re.findall(r"^MISMATCH +(\S+)", out, re.MULTILINE)


def test_without_a_gpu(ninfer, monkeypatch):
    remove_driver(monkeypatch)
    default_folder().mkdir()
    (default_folder() / "one.bin").write_bytes(bytes(1 << 19))
    lines = headings(ninfer.succeeds("doctor"))
    assert (lines["card"], lines["tier"]) == ("none", "none")
    assert lines["GPU"].startswith("not usable: no NVIDIA driver")
    assert re.fullmatch(r"NVRTC 1\d\.[\d.]+", lines["compiler"])
    assert lines["cache"] == f"{default_folder()}: 1 kernels, 0.5 MiB"


def test_a_card_is_described_though_its_toolchain_is_refused(ninfer, monkeypatch):
    Machine(86, 99, driver_cuda=12040).install(monkeypatch)
    monkeypatch.setenv("NINFER_TIER", "75")
    lines = headings(ninfer.succeeds("doctor"))
    assert (lines["card"], lines["driver"]) == ("Test card, sm_86, 12 SMs", "for CUDA 12.4")
    assert lines["tier"].startswith("75 (Turing, forced): fp16 tensor cores, 64 KiB")
    assert lines["profile"].startswith("test-card-sm86")
    assert lines["settings"].startswith("NINFER_TIER='75'")
    assert lines["GPU"].endswith("pip install '.[cuda12]'")


def test_sound_kernels_pass_in_every_config(ninfer, model, plant):
    out = ninfer.succeeds("doctor", model, "--device-profile", "off")
    assert (headings(out)["result"], mismatches(out)) == ("passed", [])
    checked = {name for line in re.findall(r"^ok .*\d  (.*)$", out, re.MULTILINE) for name in line.split(", ")}
    assert checked >= {
        "residual_embed",
        "gemm_mma",
        "weights_dequantise",
        "cuBLAS",
        "gemm_swiglu",
        "attention_flash",
        "attention_prepare",
    }
    assert checked >= {"delta_step", "delta_prepare", "delta_scan", "delta_finish", "sample_logits", "sample_token"}


@pytest.mark.parametrize(
    ("mistake", "blamed", "widths"),
    [
        pytest.param(
            (
                "gemm/mma_block.cuh",
                r"Epilogue::finish\(outputs, coord,",
                r"if (coord.strip == 1 && coord.g == 3 && "
                r"Weights::ROWS == 512) { continue; } \g<0>",
            ),
            ["output_head"],
            ["7", "1", "1"],
            id="two rows unwritten",
        ),
        pytest.param(("delta/step.cu", r"\bsilu\(", "sigmoid("), ["DeltaNet"], ["1", "1"], id="only in decode"),
        pytest.param(("sample/token.cu", r"\bsample\.position\b", "0"), ["sampling"], ["1"], id="sampling"),
    ],
)
@pytest.mark.slow
def test_a_wrong_kernel_is_named(ninfer, model, plant, mistake, blamed, widths):
    plant(*mistake)
    code, out, _ = ninfer.run("doctor", model, *QUICK)
    assert (code, mismatches(out)) == (1, blamed)
    assert re.findall(r"in a pass of (\d+):", out) == widths
    assert f"  {mistake[0].removesuffix('.cu').removesuffix('_block.cuh').replace('/', '_')} THREADS=" in out
    assert headings(out)["result"].startswith("FAILED: the GPU does not agree")


def test_a_model_in_two_stages_passes(ninfer, model, plant):
    out = ninfer.succeeds("doctor", model, *QUICK, "--devices", "0,0")
    assert (headings(out)["result"], mismatches(out)) == ("passed", [])
    assert out.count("(1 layers)") == 2
    assert re.search(r"^ok +output_head", out, re.MULTILINE)


def test_a_nan_is_a_mismatch_and_an_absurd_perplexity(ninfer, model, plant):
    plant("delta/finish.cu", r"rsqrtf\(", "rsqrtf(-1e30f + ")
    code, out, _ = ninfer.run("doctor", model, *QUICK)
    assert (code, mismatches(out)[0]) == (1, "DeltaNet")
    assert re.match(r"perplexity nan .* ABSURD", headings(out)["passage"])


@pytest.mark.slow
def test_a_moe_is_checked_and_a_wrong_one_named(plant):
    experts = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
    config = config_35b(1) | CONFIGS["qwen35"] | experts | {"shared_expert_intermediate_size": 128}
    config |= {key: config_35b()[key] for key in ("architectures", "model_type")} | {"vocab_size": 512}
    options = RuntimeOptions(device_profile="off", prefill_chunk=7)
    findings = self_check.check_model(random_artifact(config), options, silent)
    assert re.search(r"^ok +layers/0/moe \(q.*moe_route", findings_text(findings), re.MULTILINE)
    assert not findings.mismatches
    plant("moe/top_k.cuh", r"\bsigmoid\(", "silu(")
    findings = self_check.check_model(random_artifact(config), options, silent)
    assert set(mismatches(findings_text(findings))) == {"layers/0/moe"}


@pytest.mark.slow
def test_a_rotated_model_is_checked_and_a_wrong_rotation_named(plant):
    wide = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 1}
    artifact = random_artifact(CONFIGS["llama"] | wide | {"vocab_size": 512}, Recipe("t2", T2, T2, T2), transforms=True)
    options = RuntimeOptions(device_profile="off", prefill_chunk=1)
    assert not self_check.check_model(artifact, options, silent).mismatches
    plant("inputs/hadamard.cu", r"quarter & warp_index", "quarter ^ warp_index")
    assert self_check.check_model(artifact, options, silent).mismatches[0].name == "embedding"


@pytest.mark.slow
def test_a_tower_is_checked_and_a_wrong_one_named(ninfer, model, plant, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "IMAGE_TOKENS", 72)
    path = tmp_path / "seeing.ninfer"
    write_artifact(random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}, vision=True), path)
    out = ninfer.succeeds("doctor", path, "--vision", *QUICK)
    (kernels,) = re.findall(r"^ok +vision tower .*\d  (.*)$", out, re.MULTILINE)
    assert set(kernels.split(", ")) >= {
        "attention_flash",
        *(f"vision_{file.stem}" for file in KERNEL_FOLDER.glob("vision/*.cu")),
    }
    plant("vision/heads.cu", r"patch.row : patch.column", "patch.column : patch.row")
    code, out, _ = ninfer.run("doctor", path, "--vision", *QUICK)
    assert (code, mismatches(out)) == (1, ["vision"])
    assert re.findall(r"in a pass of (\d+):", out) == ["72", "2"]


def test_without_a_gpu_the_passage_still_exposes_random_weights(ninfer, model, monkeypatch):
    remove_driver(monkeypatch)
    code, out, _ = ninfer.run("doctor", model)
    lines = headings(out)
    assert (code, lines["kernels"]) == (1, "not checked, as there is no usable GPU")
    assert "ABSURD" in lines["passage"]
    assert lines["result"].startswith("FAILED: the model does not predict")


@pytest.mark.parametrize("start", ["<bos>", "<|turn>model\n<|channel>thought\n<channel|>"], ids=["BOS", "turn"])
def test_a_model_that_predicts_prose_only_after_its_usual_start_passes(ninfer, tmp_path, monkeypatch, start):
    def logits(runtime, token_ids):
        """After `start` the passage's next token has half of the probability. Elsewhere all tokens are alike."""
        rows = np.zeros((len(token_ids), 512), np.float32)
        for at in range(len(token_ids)):
            if token_ids[: at + 1][-len(wanted) :] == wanted:
                for row, token_id in zip(rows[at:], tokenizer.encode(self_check.PASSAGE), strict=False):
                    row[token_id] = np.log(511)
        return rows

    files = far_text.resources("gemma")
    config = json.loads(files["tokenizer_config.json"]) | {"add_bos_token": True}
    files = files | {"tokenizer_config.json": json.dumps(config).encode()}
    write_checkpoint(tmp_path, LLAMA | {"vocab_size": 512, "max_position_embeddings": 512})
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    tokenizer = Tokenizer(files.get)
    wanted = tokenizer.encode(start)
    remove_driver(monkeypatch)
    monkeypatch.setattr(Runtime, "logits", logits)
    ninfer.succeeds("convert", tmp_path, tmp_path / "a.ninfer")
    assert headings(ninfer.succeeds("doctor", tmp_path / "a.ninfer"))["passage"].startswith("perplexity 2.00 over 319")


def test_perplexity_is_that_of_each_next_token():
    probabilities = np.float32([[0.25, 0.5, 0.25], [0.125, 0.125, 0.75]])
    runtime = SimpleNamespace(logits=lambda ids: np.log(probabilities[: len(ids)]) + 1000)
    assert perplexity(runtime, [2, 1, 0]) == pytest.approx(4, rel=1e-3)


@pytest.mark.gpu
def test_the_27b_shapes_pass_on_this_gpu():
    """The CPU repeats every GEMM, so there is one layer of each kind, and a head just large enough for its configs."""
    changes = {"layer_types": ["linear_attention", "full_attention"], "vocab_size": 16_384}
    artifact = random_artifact({**config_27b(layers=2), **changes}, vision=OFFICIAL_SIZES | {"depth": 1})
    options = RuntimeOptions.of(backend="cuda", device_profile="off", vision=VisionOptions())
    findings = self_check.check_model(artifact, options, silent)
    print(findings_text(findings))
    assert findings.checks[-1].name == "vision tower"
    assert not findings.mismatches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mistake", "blamed"),
    [
        ("gemma4_moe", ("residual/rescale.cu", r"tanhf\(", "("), "output_head"),
        ("gpt_oss", ("residual/add_branch.cu", r"add\(row, biases\);", ""), "layers/0/attention/output"),
        ("deepseek_v3", ("attention/prepare_latent.cu", r"by\(token", "by(-token"), "attention"),
    ],
)
def test_in_a_far_family_only_the_wrong_kernel_is_named(ninfer, tmp_path, plant, name, mistake, blamed):
    plant(*mistake)
    code, out, _ = ninfer.run("doctor", write_gguf(tmp_path / "model.gguf", name), *QUICK)
    assert (code, mismatches(out)) == (1, [blamed])
