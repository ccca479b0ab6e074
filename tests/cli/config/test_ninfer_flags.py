"""NInfer's launch profiles and core flags, as its users type them, run on tiny models."""

import base64
import gc
import io
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from ninfer_cli.artifact.hub.catalogue import catalogue
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB, free_host_bytes
from ninfer_cli.cli.app import dispatch
from ninfer_cli.cli.commands import serve_process
from ninfer_cli.cli.config.profiles import profiles_of
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.server.server import Server
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.usefixtures("own_surroundings")

DENSE, MOE = "qwen3_8_27b.ninfer", "qwen3_6_35b_a3b.ninfer"
MTP3 = "--spec mtp --draft-tokens 3 --lm-head-draft"
TUNED = (
    "--max-context 262144 --kv-capacity 262144 --kv-dtype rk4v4 --gdn-state-fp16 --max-pending-requests 16 --vision "
    "--vision-residency overlay --max-private-continuations 8 --max-shared-prefixes 8 --host-state-slots 32 "
    "--host-kv-mib 8192 --auto-prefix-grid"
)
LAUNCH_LINES = {
    "tuned": f"{DENSE} {TUNED} --max-concurrency 1 --prefill-chunk 4096 --spec dflash2 --draft-tokens 7 "
    "--lm-head-draft --prefill-cublas --embedding-q4",
    "tuned mtp": f"{DENSE} {TUNED} --max-concurrency 2 --prefill-chunk 2048 {MTP3} --prefill-cublas --embedding-q4 "
    "--lm-head-q6",
    "tuned none": f"{DENSE} {TUNED} --max-concurrency 2 --prefill-chunk 2048 --prefill-cublas --embedding-q4",
    "int8": f"{DENSE} --max-concurrency 1 --prefill-chunk 1024 {MTP3} --max-context 65536 --kv-capacity 65536 "
    "--kv-dtype int8 --max-pending-requests 16",
    "c8": f"{DENSE} --max-concurrency 8 --prefill-chunk 512 {MTP3} --max-context 8192 --kv-capacity 16384 "
    "--kv-dtype int8 --max-pending-requests 32 --max-private-continuations 16 --host-state-slots 16",
    "moe": f"{MOE} {TUNED} --max-concurrency 3 --prefill-chunk 512 {MTP3} --mtp-experts-q4",
}
KV_DTYPES = "bf16", "int8", "fp8", "rk8v4", "rk4v4", "rk4v4-e8", "rk2v4-e8", "nvfp4", "k8v4", "bf16p"
CORE_FLAGS = [
    *(f"{DENSE} --kv-dtype {name}" for name in KV_DTYPES),
    f"{DENSE} --kv-capacity auto --kv-headroom-mib 64 --prefill-chunk 128 --device 0 --log-level trace",
    f"{DENSE} --kv-capacity auto --vram-headroom-mib 64 --spec none --no-thinking --greedy --chat-template t.jinja",
    f"{DENSE} --spec mtp --draft-tokens 15 --full-draft-head --ngram-draft-tokens 63 --ngram-min-match 4",
    f"{DENSE} --spec dflash2 --draft-tokens 7 --lm-head-draft --ngram-draft-tokens 0 --gdn-state-fp16",
    f"{MOE} --spec dflash --draft-tokens 1 --ngram-min-match 64 --embedding-q4",
    f"{MOE} {MTP3} --mtp-experts-q4 --embedding-q6 --lm-head-q4 --mlp-a8-decode --prefill-cublas",
    f"{MOE} --expert-residency host --expert-cache-mib auto --expert-dma-share 0.5 --expert-cpu-threads 8",
    f"{MOE} --expert-residency device --expert-direct off",
    f"{DENSE} --devices 0,0 --lm-head-q6",
    f"{DENSE} --devices 0,1 --stage-layers 1,1 {MTP3}",
    f"{DENSE} --rope-yarn --max-context 270000",
    f"{DENSE} --rope-yarn-factor 4",
    f"{DENSE} --vision --vision-residency resident --vision-max-merged 16384",
    f"{DENSE} --vision --vision-residency overlay --vision-max-merged 64 {MTP3}",
    f"{DENSE} --vision --vision-residency cpu",
    f"{DENSE} --temperature 2 --top-p 0.5 --min-p 0.1 --top-k 0 --presence-penalty -2 --frequency-penalty 2 "
    f"--seed {2**64 - 1}",
]
SERVER_FLAGS = [
    "--model-id mine --api-key key --cors --max-request-mib 384 --default-max-tokens 9 --request-log-jsonl log",
    "--default-thinking-budget 64 --default-reasoning-effort low --preserve-thinking --structured-output",
    f"{MTP3} --adaptive-mtp --no-prefix-reuse --device-profile off --device-profile-path profiles.json",
    "--use-original-prefix-caching --device-state-slots 1 --host-state-slots 1 --host-kv-mib 16",
    "--use-alt-prefix-caching --host-cache-mib 16 --disk-kv-path kv --disk-kv-gib 1 --disk-kv-restore",
]
SMALL = "--max-context 512 --max-concurrency 2"
TOKENS = 6


def messages(with_image):
    content = [{"type": "text", "text": "What is this?"}]
    if with_image:
        Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": content}]


@pytest.fixture(autouse=True)
def _template(tmp_path):
    (tmp_path / "t.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")


@pytest.fixture
def serve(monkeypatch):
    """Runs `ninfer-serve` in this process until it has answered one chat, and checks that answer."""
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    run_until_stopped, close = Server.run_until_stopped, Runtime.close

    def serve(line, *, image, drafts):
        answers, specs = [], []
        monkeypatch.setattr(Runtime, "close", lambda runtime: (specs.append(runtime.spec), close(runtime)))

        def ask(server):
            try:
                while not server.ready.wait(0.02):
                    if server.should_exit:
                        return None
                body = {"messages": messages(image), "max_tokens": TOKENS, "ignore_eos": True}
                with httpx.Client(headers={"x-api-key": "key"}, verify=False, trust_env=False) as client:
                    return client.post(f"{server.url}/v1/chat/completions", json=body, timeout=PATIENCE_SECONDS)
            finally:
                server.stop()

        def run(server):
            with ThreadPoolExecutor() as pool:
                answers.append(pool.submit(ask, server))
                try:
                    run_until_stopped(server)
                finally:
                    server.stop()
            server.engine.join()

        monkeypatch.setattr(Server, "run_until_stopped", run)
        assert dispatch("ninfer-serve", f"--host 127.0.0.1 --port 0 --backend cpu {line}".split()) == 0
        response = answers[0].result()
        assert response.status_code == 200, response.text
        usage, timings = (response.json()[key] for key in ("usage", "timings"))
        assert usage["completion_tokens"] == TOKENS
        assert (usage["prompt_tokens"] > 64) == image
        spec = specs[-1]
        if spec and spec.adaptive:  # A random drafter rests.
            assert drafts
        else:
            assert (timings.get("draft_n", 0) > 0) == drafts

    return serve


def has_drafter(line):
    return "--spec none" not in line


@pytest.mark.slow
@pytest.mark.skipif(free_host_bytes() < 6 * GIB, reason="these lines reserve a full context and a large cache")
@pytest.mark.parametrize("line", LAUNCH_LINES.values(), ids=LAUNCH_LINES)
def test_the_lines_of_ninfers_launcher(serve, line):
    serve(f"{line} --pending-timeout-ms 600000", image="--vision" in line, drafts=has_drafter(line))


@pytest.mark.parametrize(("model", "profile"), [(model, name) for model in catalogue() for name in profiles_of(model)])
def test_our_profiles(serve, model, profile):
    serve(f"{model} --profile {profile} {SMALL}", image=profile == "tuned", drafts=True)


@pytest.mark.slow
@pytest.mark.parametrize("line", CORE_FLAGS)
def test_core_flags_of_ninfer(line, tmp_path, capsys):
    (tmp_path / "chat.json").write_text(json.dumps(messages("--vision" in line)))
    common = f"--messages chat.json --max-new {TOKENS} --max-context 512 --backend cpu"
    assert dispatch("ninfer", f"{common} {line}".split()) == 0
    summary = capsys.readouterr().err
    assert re.search(r"generated tokens\s+[1-9]", summary)
    assert ("drafted tokens" in summary) == has_drafter(line)


@pytest.mark.slow
@pytest.mark.parametrize("line", [*CORE_FLAGS, *(f"{DENSE} {line}" for line in SERVER_FLAGS)])
def test_core_flags_of_ninfer_serve(serve, line):
    serve(f"{SMALL} {line}", image="--vision" in line, drafts=has_drafter(line))


def test_a_profile_on_a_file_without_a_tower_says_how_to_go_on(serve, monkeypatch, models):
    monkeypatch.setenv("NINFER_MODEL", str(models / "blind.ninfer"))
    with pytest.raises(NinferError, match="NINFER_VISION=off"):
        serve(f"qwen38-27b --profile tuned {SMALL}", image=False, drafts=True)
    monkeypatch.setenv("NINFER_VISION", "off")
    serve(f"qwen38-27b --profile tuned {SMALL}", image=False, drafts=True)


@pytest.fixture
def chosen(monkeypatch):
    """The runtime's options for a command line and an environment."""

    def chosen(line, **environment):
        calls = []
        monkeypatch.setattr(serve_process, "serve", calls.append)
        for name, value in environment.items():
            monkeypatch.setenv(f"NINFER_{name}", value)
        assert dispatch("ninfer-serve", line.split()) == 0
        return calls[0].runtime

    return chosen


@pytest.mark.parametrize(
    ("line", "environment", "vision"),
    [
        ("qwen38-27b --profile tuned", {}, VisionOptions(overlay=True)),
        ("qwen38-27b --profile tuned", {"VISION_RESIDENCY": "resident"}, VisionOptions()),
        ("qwen38-27b --profile tuned", {"VISION": "off", "VISION_RESIDENCY": "overlay"}, None),
        ("qwen38-27b --profile tuned --vision-offload off", {}, VisionOptions()),
        ("qwen38-27b --profile int8", {}, None),
        ("qwen38-27b --profile int8", {"VISION": "on"}, VisionOptions()),
        ("qwen38-27b --profile tuned --vision-cpu", {}, VisionOptions(overlay=True, max_merged=256)),
        ("m --vision-cpu", {}, VisionOptions(overlay=True, max_merged=256)),
        ("m --vision --vision-offload on", {}, VisionOptions(overlay=True)),
    ],
)
def test_the_ways_to_ask_for_vision(chosen, line, environment, vision):
    assert chosen(line, **environment).vision == vision


def test_overrides_without_an_effect_are_explained(chosen, capsys):
    idle = {"FALLBACK": "off", "SERVER": "./ninfer-serve", "GRAFTS": "off", "GRAFT_DIR": "grafts"}
    assert chosen("qwen38-27b --profile tuned", SPEC="none", DRAFT_TOKENS="7", **idle).speculation is None
    assert re.findall(r"NINFER_(\w+) has no effect", capsys.readouterr().err) == list(idle)
    with pytest.raises(NinferError, match=r"NINFER_DEFAULT_GRAFT: .* needs prompt grafts"):
        chosen("qwen38-27b --profile tuned", DEFAULT_GRAFT="mine")
