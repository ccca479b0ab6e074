"""`ninfer-perplexity` as its users and their scripts meet it."""

import errno
import io
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from ninfer_cli import Engine, cli
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.cli.terminal import console
from ninfer_cli.ops.reference import backend as reference
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.models import write_gguf
from tests.golden.models import CONFIGS
from tests.golden.smollm2 import PASSAGE, REPOSITORY, converted
from tests.support.json_keys import json_keys
from tests.support.random_models import random_artifact
from tests.support.scores import divergences, target_scores

CONFIG = {**CONFIGS["llama"], "vocab_size": 512}
MODELS = {
    "bf16": (CONFIG, "bf16"),
    "q4": (CONFIG, "q4"),
    "small_heads": ({**CONFIG, "head_dim": 32}, "bf16"),
    "wordier": ({**CONFIG, "vocab_size": 1024}, "bf16"),
}
TEXT = "A lock lifts or lowers a boat between two stretches of water that lie at different heights."
SMALL = "--context", 32, "--stride", 20
FIGURES = {"scored_tokens", "total_nll", "mean_nll", "perplexity"}
NINFER_KEYS = {
    "metric": "name log_base",
    "artifact": "path architecture name prefill_signature formats",
    "corpus": "id mode source stream_count",
    "execution": "purpose device context_tokens stride_tokens windows kv_dtype rope_yarn rope_yarn_factor "
    "rope_scaling_factor rope_scaling_original_context fast_prefill_kernel prefill_chunk_tokens score_tile_tokens",
    "timing": "load_seconds read_and_tokenize_seconds score_seconds total_seconds scored_tokens_per_second",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (config, recipe) in MODELS.items():
        write_artifact(random_artifact(config, recipe, name="tiny/model"), folder / f"{name}.ninfer")
    return {name: folder / f"{name}.ninfer" for name in MODELS}


@pytest.fixture
def perplexity(monkeypatch, capsys, tmp_path):
    """Runs in a folder that holds `text.txt`, and returns (exit code, stdout, stderr)."""
    monkeypatch.setattr(console.log, "handlers", [])
    monkeypatch.setattr(console, "QUIET_SECONDS", float("inf"))
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)
    level = console.log.level

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ninfer-perplexity", *map(str, arguments), "--backend", "cpu"])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    yield run
    console.log.setLevel(level)


def report_of(outcome):
    code, out, err = outcome
    assert code == 0, err
    return json.loads(Path(json.loads(out.splitlines()[-1].removeprefix("report: "))).read_text())


def sliding(logits_of, ids, context, stride):
    """The protocol, written again: the logits that predict each token but the first."""
    rows, scored = [], 1
    while scored < len(ids):
        end = min(context if scored == 1 else scored + stride, len(ids))
        rows.append(logits_of(ids[max(end - context, 0) : end])[scored - end - 1 : -1])
        scored = end
    return np.concatenate(rows)


def expected_logits(path, kv_dtype):
    with Engine(path, "cpu", kv_dtype=kv_dtype, max_context=64) as engine:
        ids = engine.tokenize(TEXT)
        public = Tokenizer(random_artifact(CONFIG).resource).tokenizer_size
        return sliding(engine.logits, ids, 32, 20)[:, :public], ids


def test_piped_text_scores_as_its_file_does_and_json_is_the_report(perplexity, models, monkeypatch):
    def piped(data, *more):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return perplexity(models["bf16"], "--text", "-", "--json", *SMALL, *more)

    code, out, _ = piped(TEXT.encode("utf-16"))
    assert (code, os.listdir()) == (0, ["text.txt"])
    assert json.loads(out)["overall"] == report_of(perplexity(models["bf16"], "--text", "text.txt", *SMALL))["overall"]
    assert piped(TEXT.encode(), "--output", "kept")[1] == Path("kept/report.json").read_text()
    for data, complaint in (b"", "is empty"), (b"a", "has fewer than two tokens"), (b"\xff", "is not UTF-8"):
        code, out, err = piped(data)
        assert (code, out) == (1, "")
        assert f"the piped text {complaint}" in err


def test_every_window_starts_with_bos_if_the_model_expects_it(perplexity, tmp_path):
    tokens = {"tokenizer.ggml.bos_token_id": 310, "tokenizer.ggml.add_bos_token": True}
    path = write_gguf(tmp_path / "bos.gguf", "llama", tokens)
    report = report_of(perplexity(path, "--text", "text.txt", *SMALL))
    with Engine(path, "cpu", max_context=64) as engine:
        ids = [310, *engine.tokenize(TEXT)]
        logits = sliding(lambda window: engine.logits([310, *window[1:]]), ids, 32, 20)
    nll = -target_scores(logits[:, :315], ids)
    assert (ids.count(310), report["execution"]["bos_token_id"]) == (1, 310)
    assert report["overall"]["scored_tokens"] == len(nll)
    assert report["overall"]["perplexity"] == pytest.approx(np.exp(nll.mean()), rel=1e-4)


def test_a_text_gives_the_table_and_the_report_of_ninfer(perplexity, models):
    outcome = perplexity(models["bf16"], "--text", "text.txt", *SMALL, "--fast-prefill-kernel")
    report, lines = report_of(outcome), outcome[1].splitlines()
    nll = -target_scores(*expected_logits(models["bf16"], "int8"))
    overall = report["overall"]
    assert overall["scored_tokens"] == len(nll) > 52
    assert overall["perplexity"] == pytest.approx(np.exp(nll.mean()), rel=1e-4)
    assert overall["mean_nll_standard_error"] == pytest.approx(nll.std(ddof=1) / len(nll) ** 0.5, rel=1e-3)

    cells = f"{len(nll):>16}{overall['mean_nll']:>16.6f}{overall['perplexity']:>16.6f}"
    assert lines[:9] == [
        "Perplexity result",
        "artifact: tiny/model",
        "kv: int8-g64, corpus: custom-text.txt / custom, context/stride: 32/20",
        "",
        "domain                            tokens        mean_nll             ppl",
        f"custom                  {cells}",
        f"overall                 {cells}",
        "",
        f"standard error: {overall['perplexity_standard_error']:.6f}",
    ]
    assert re.fullmatch(r"score rate: \d+\.\d tok/s", lines[9])
    [written] = (path.as_posix() for path in Path("profiles").rglob("*") if path.is_file())
    folders = r"profiles/perplexity/tiny-model/\w{16}/int8-g64/custom-text.txt/custom/\d{8}-\d{6}"
    assert re.fullmatch(f"{folders}/report.json", written)

    assert report["schema_version"] == 4
    for key, fields in NINFER_KEYS.items():
        assert report[key].keys() >= set(fields.split())
    [stream], [domain] = report["streams"], report["domains"]
    assert stream.keys() >= {*FIGURES, "id", "domain", "path", "seconds"}
    assert (stream["input_tokens"], stream["unscored_tokens"]) == (len(nll) + 1, 1)
    assert domain == {"domain": "custom", **overall}
    second = stream["windows"][1]
    keys = "index input_begin input_end target_begin target_end first_target scored_tokens"
    assert [second[key] for key in keys.split()] == [1, 20, 52, 32, 52, 12, 20]
    assert second["total_nll"] == pytest.approx(nll[31:51].sum(), rel=1e-4)
    assert second.keys() >= {*FIGURES, "seconds"}


def test_a_corpus_is_weighted_by_tokens_and_grouped_by_domain(perplexity, models):
    streams = [("a", "web", TEXT), ("b", "code", TEXT[:40]), ("c", "web", TEXT[50:])]
    for id, _, text in streams:
        Path(id).write_text(text)
    listed = [{"id": id, "domain": domain, "path": id} for id, domain, _ in streams]
    modes = {"full": ["a", "b", "c"], "quick": ["c"]}
    Path("manifest.json").write_text(json.dumps({"corpus_id": "..", "streams": listed, "modes": modes}))
    Path("run.conf").write_text(f"model = {models['bf16']}\ncorpus = manifest.json\ncontext = 16\ndisjoint = true")

    outcome = perplexity("--config", "run.conf")
    report = report_of(outcome)
    a, b, c = report["streams"]
    assert "context/stride: 16/16 (disjoint windows)" in outcome[1]
    assert "/unknown/full/" in outcome[1]
    assert (report["execution"]["windows"], report["execution"]["stride_tokens"]) == ("disjoint", 16)
    assert a["scored_tokens"] == a["input_tokens"] // 16 * 15 == a["input_tokens"] - a["unscored_tokens"]
    domains = [(domain["domain"], domain["total_nll"]) for domain in report["domains"]]
    assert domains == [("code", b["total_nll"]), ("web", a["total_nll"] + c["total_nll"])]
    total, tokens = (a[key] + b[key] + c[key] for key in ("total_nll", "scored_tokens"))
    assert report["overall"]["perplexity"] == pytest.approx(np.exp(total / tokens))

    for _ in range(2):
        assert report_of(perplexity("--config", "run.conf", "--quick"))["overall"]["total_nll"] == c["total_nll"]
    assert len(list(Path("profiles").rglob("report.json"))) == 3
    assert report_of(perplexity("--config", "run.conf", "--text", "a"))["overall"]["total_nll"] == a["total_nll"]


def test_against_gives_what_a_quantisation_costs(perplexity, models):
    against = "--against", models["bf16"], "--against-kv-dtype", "bf16"
    outcome = perplexity(models["q4"], "--text", "text.txt", *SMALL, *against)
    report = report_of(outcome)
    (own, ids), (theirs, _) = expected_logits(models["q4"], "int8"), expected_logits(models["bf16"], "bf16")
    figures = report["overall"]["against"]
    assert figures["kl_divergence"] == pytest.approx(divergences(theirs, own).mean(), rel=1e-3)
    assert figures["baseline_mean_nll"] == pytest.approx(-target_scores(theirs, ids).mean(), rel=1e-5)
    assert figures["extra_nll"] == pytest.approx(report["overall"]["mean_nll"] - figures["baseline_mean_nll"], abs=1e-6)
    assert figures["same_top_token"] == np.mean(own.argmax(-1) == theirs.argmax(-1))
    assert report["against"]["kv_dtype"] == "bf16"
    assert report["against"]["prefill_signature"] != report["artifact"]["prefill_signature"]
    assert f"\nkl divergence: {figures['kl_divergence']:.6f} +/- " in outcome[1]


@pytest.mark.parametrize("output", [(), ("--output", "new/folder"), ("--output", "mine")])
def test_a_full_disk_costs_only_the_report_and_leaves_no_folder(perplexity, models, monkeypatch, output):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("mine").mkdir()
    monkeypatch.setattr(os, "fsync", full)
    code, out, err = perplexity(models["bf16"], "--text", "text.txt", *output)
    assert (code, err.count("\n")) == (1, 1)
    assert "report.json: No space left" in err
    assert re.search(r"^overall +\d+ +[\d.]+ +[\d.]+$", out, re.MULTILINE)
    assert "report:" not in out
    assert sorted(map(str, Path().rglob("*"))) == ["mine", "text.txt"]


def test_two_tokens_have_a_perplexity_but_no_standard_error(perplexity, models):
    Path("text.txt").write_text("<|im_start|><|im_end|>")
    overall = report_of(perplexity(models["bf16"], "--text", "text.txt"))["overall"]
    assert (overall["scored_tokens"], overall["perplexity_standard_error"]) == (1, None)


def test_the_default_falls_back_where_int8_cannot_hold_the_heads(perplexity, models):
    outcome = perplexity(models["small_heads"], "--text", "text.txt")
    assert report_of(outcome)["execution"]["kv_dtype"] == "bf16"
    assert report_of(outcome)["execution"]["prefill_a8"] is False, "neither the file nor the card may decide"
    assert outcome[2] == "ninfer: int8 KV cannot hold heads of 32, so the KV cache is bf16\n"


def test_a_baseline_that_does_not_fit_beside_the_model_is_refused(perplexity, models, monkeypatch):
    free = iter([1 << 40])
    monkeypatch.setattr(reference, "free_host_bytes", lambda: next(free, 0))
    code, out, err = perplexity(models["q4"], "--text", "text.txt", "--against", models["bf16"], "--output", "out")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "--against holds both models at once, and the second does not fit: not enough memory" in err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "content", "complaint"),
    [
        ("{bf16} --text bad", b"", "bad is empty"),
        ("{bf16} --text bad", b"a", "bad has fewer than two tokens"),
        ("{bf16} --text bad", b"PK\3\4\0\0", "bad is not text"),
        ("{bf16} --text bad", b"\x89PNG", "bad is not UTF-8"),
        ("{bf16} --text absent", b"", "cannot read absent"),
        ("{bf16} --text .", b"", "cannot read ."),
        ("{bf16} --corpus bad", b"{", "the manifest bad is not valid JSON"),
        ("{bf16} --corpus bad", b"{}", "corpus_id must be"),
        ("{bf16}", b"", "give either --text FILE or --corpus MANIFEST"),
        ("{bf16} text.txt", b"", "unexpected argument 'text.txt' after the model; see --help"),
        ("{bf16} --text text.txt --corpus bad", b"", "contradicts --corpus"),
        ("{bf16} --text text.txt --quick", b"", "contradicts --quick"),
        ("{bf16} --text text.txt --context 2048", b"", "give --stride 1024"),
        ("{bf16} --text text.txt --disjoint", b"", "less than one window of 4,096"),
        ("{bf16} --text text.txt --output .", b"", "is not an empty folder"),
        ("{bf16} --text text.txt --output bad", b"", "is not an empty folder"),
        ("{bf16} --text text.txt --output bad/inner", b"", "cannot make the folder"),
        ("{bf16} --text text.txt --kv-dtype fp5", b"", "no KV format 'fp5'"),
        ("{bf16} --text text.txt --rope-scaling-factor 2", b"", "--rope-scaling-factor 2 needs"),
        ("{bf16} --text text.txt --against-kv-dtype bf16", b"", "needs --against"),
        ("{bf16} --text text.txt --against {wordier}", b"", "different tokenizers"),
        ("{small_heads} --text text.txt --kv-dtype int8", b"", "use --kv-dtype bf16"),
    ],
)
def test_mistakes_get_one_line_before_the_model_loads(perplexity, models, monkeypatch, arguments, content, complaint):
    monkeypatch.setattr("ninfer_cli.evaluate.perplexity.run.Runtime", lambda *_: pytest.fail("the model was loaded"))
    Path("bad").write_bytes(content)
    code, out, err = perplexity(*(word.format(**models) for word in arguments.split()))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert complaint in err
    assert not Path("profiles").exists()


@pytest.mark.download
def test_smollm2_has_the_perplexity_that_transformers_gives_it(perplexity, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from pydoc_data.topics import topics

    text = PASSAGE + topics["execmodel"]
    Path("text.txt").write_bytes(text.encode())
    ids = transformers.AutoTokenizer.from_pretrained(REPOSITORY).encode(text, add_special_tokens=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    with torch.inference_mode():
        logits = torch.from_numpy(sliding(lambda part: model(torch.tensor([part])).logits[0].numpy(), ids, 1024, 768))
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).exp().item()
    flags = "--text", "text.txt", "--context", 1024, "--stride", 768, "--kv-dtype", "bf16"
    overall = report_of(perplexity(converted("bf16", tmp_path), *flags))["overall"]
    print(f"{len(ids)} tokens: perplexity {overall['perplexity']:.6f}, and {expected:.6f} in transformers")
    assert overall["scored_tokens"] == len(ids) - 1
    assert overall["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_the_keys_added_to_ninfer_s_report_stay(perplexity, models):
    keys = json_keys(report_of(perplexity(models["q4"], "--text", "text.txt", *SMALL, "--against", models["bf16"])))
    metrics = "against mean_nll_standard_error perplexity_standard_error"
    added = {
        "/producer": "name version extension_version",
        "/execution": "processor kv_storage prefill_a8 mlp_a8_decode prefill_a4 gdn_state_fp16 embedding_bits "
        "lm_head_bits",
        "/timing": "input_tokens_per_second",
        "/against": f"{NINFER_KEYS['artifact']} kv_dtype",
        "/streams": f"text_sha256 {metrics}",
        "/streams/windows": metrics,
        "/overall": metrics,
        "/overall/against": "baseline_mean_nll baseline_perplexity extra_nll extra_nll_standard_error kl_divergence "
        "kl_divergence_standard_error same_top_token",
    }
    for path, names in added.items():
        assert set(keys[path].split()) >= set(names.split())
