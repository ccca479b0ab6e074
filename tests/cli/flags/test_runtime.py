"""Every option is declared once, and reaches `RuntimeOptions` from each command and from `Engine`."""

from dataclasses import fields

import pytest

from ninfer_cli import Engine, NinferError
from ninfer_cli.cli.flags.runtime import RuntimeFlags
from ninfer_cli.engine import engine
from ninfer_cli.engine.options import DevicePlacement, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.config import Numerics

OPTIONS = {
    "backend": ("--backend cpu", {"backend": "cpu"}),
    "device": ("--device 1", {"device": 1}),
    "devices": ("--devices 0,1", {"devices": (0, 1)}),
    "stage_layers": ("--devices 0,1 --stage-layers 3,5", {"devices": (0, 1), "stage_layers": (3, 5)}),
    "expert_residency": ("--expert-residency host", {"expert_residency": "host"}),
    "expert_cache_mib": ("--expert-cache-mib 0", {"expert_cache_mib": 0}),
    "expert_stream_tokens": ("--expert-stream-tokens 99", {"expert_stream_tokens": 99}),
    "kv_dtype": ("--kv-dtype int8", {"kv_dtype": "int8"}),
    "rope_yarn": ("--rope-yarn", {"rope_yarn": True}),
    "rope_yarn_factor": ("--rope-yarn-factor 2", {"rope_yarn_factor": 2}),
    "prefill_a8": ("--no-prefill-a8", {"prefill_a8": False}),
    "mlp_a8_decode": ("--mlp-a8-decode", {"mlp_a8_decode": True}),
    "prefill_a4": ("--prefill-a4", {"prefill_a4": True}),
    "gdn_state_fp16": ("--gdn-state-fp16", {"gdn_state_fp16": True}),
    "embedding_bits": ("--embedding-q6", {"embedding_bits": 6}),
    "lm_head_bits": ("--lm-head-q4", {"lm_head_bits": 4}),
    "mtp_experts_q4": ("--mtp-experts-q4", {"mtp_experts_q4": True}),
    "max_context": ("--max-context 99", {"max_context": 99}),
    "kv_capacity": ("--kv-capacity 99", {"kv_capacity": 99}),
    "kv_headroom_mib": ("--kv-headroom-mib 9", {"kv_headroom_mib": 9}),
    "prefill_chunk": ("--prefill-chunk 9", {"prefill_chunk": 9}),
    "cuda_graph": ("--no-cuda-graph", {"cuda_graph": False}),
    "device_profile": ("--device-profile off", {"device_profile": "off"}),
}
GROUPS = {"placement", "numerics", "speculation", "vision"}
SERVER_ONLY = {"slots", "prefix_cache", "host_cache_mib", "disk"}
PLACEMENT = {field.name for field in fields(DevicePlacement)}
CONTEXT = {"max_context", "kv_capacity"}
LACKING = {
    "run": set(),
    "serve": set(),
    "bench": CONTEXT,
    "perplexity": {*CONTEXT, "cuda_graph", "kv_dtype"},  # Its own --kv-dtype has a default that follows the model.
    "doctor": {*CONTEXT, "kv_headroom_mib", "cuda_graph", "prefill_a8"},
    "inspect": {"cuda_graph", "device_profile"},
    "compile --arch 86": {*PLACEMENT, "kv_headroom_mib", "cuda_graph"},
}


class ReachedError(Exception):
    """Carries the options out before anything is loaded."""


def test_every_field_is_listed_here():
    names = {field.name for group in (RuntimeOptions, DevicePlacement, Numerics) for field in fields(group)}
    no_flags = {"spare_slots", "kernel_wait"}
    assert names - GROUPS - SERVER_ONLY - no_flags == {*OPTIONS, "device_profile_path"} == set(engine.OPTIONS)


@pytest.mark.parametrize("command", LACKING)
def test_every_flag_sets_its_field(ninfer, monkeypatch, command):
    chosen = RuntimeFlags.chosen

    speculation = None if command in ("bench", "perplexity", "doctor") else Speculation("auto")

    def stop(flags, **defaults):
        raise ReachedError(chosen(flags, **defaults))

    monkeypatch.setattr(RuntimeFlags, "chosen", stop)
    for name in OPTIONS.keys() - LACKING[command]:
        flags, keywords = OPTIONS[name]
        with pytest.raises(ReachedError) as reached:
            ninfer.run(*f"{command} absent.ninfer {flags}".split())
        assert reached.value.args == (RuntimeOptions.of(**keywords, speculation=speculation),)


def test_every_keyword_of_engine_sets_its_field(monkeypatch):
    def stop(model, options, *rest):
        raise ReachedError(options)

    monkeypatch.setattr(engine, "load_model", stop)
    for _, keywords in OPTIONS.values():
        with pytest.raises(ReachedError) as reached:
            Engine("absent.ninfer", **keywords)
        assert reached.value.args == (RuntimeOptions.of(**keywords, spare_slots=True, speculation=Speculation("auto")),)


@pytest.mark.parametrize(
    ("keywords", "kind", "complaint"),
    [
        ({"max_contxt": 9}, TypeError, "no option 'max_contxt'; the nearest is 'max_context'"),
        ({"slots": 2}, TypeError, "no option 'slots'"),
        ({"devices": "0,1"}, NinferError, "devices must be a list of GPUs"),
        ({"device": 1, "devices": [0, 1]}, NinferError, "device contradicts devices"),
        ({"devices": [0, 1], "stage_layers": 2}, NinferError, "stage_layers must be a list of counts"),
        ({"devices": [0, 1], "stage_layers": ["1", "1"]}, NinferError, "a positive count for each"),
    ],
)
def test_engine_names_a_bad_keyword(keywords, kind, complaint):
    with pytest.raises(kind, match=complaint):
        Engine("absent.ninfer", **keywords)


@pytest.mark.parametrize("command", LACKING)
def test_every_command_refuses_contradictions(ninfer, command):
    pairs = ["--embedding-q4 --embedding-q6", *(() if "device" in LACKING[command] else ["--device 0 --devices 0,1"])]
    for pair in pairs:
        assert "contradicts" in ninfer.fails(*f"{command} absent.ninfer {pair}".split())
