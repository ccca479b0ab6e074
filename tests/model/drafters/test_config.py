from dataclasses import replace

import pytest

from ninfer_cli.artifact.ninfer.directory import Component
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter, has_proposal_head, held_drafters
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import DRAFTER_CONFIGS, TOKEN_IDS, VOCABULARY, seeded_artifact
from tests.model.drafters.drafting import started
from tests.support.backends import REFERENCE

OWN = DRAFTER_CONFIGS["dflash2"]["dflash_config"]


def refusal(artifact, kind, proposal_head=False):
    backend = ReferenceBackend(BackendConfig(8, 1, VOCABULARY, drafts=3))
    with pytest.raises(NinferError) as caught:
        build_drafter(artifact, backend.draft_ops, build_model(artifact, backend.ops), kind, proposal_head)
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) < 300
    return message


def with_proposal(record):
    artifact = seeded_artifact("qwen35", drafters=["mtp"])
    components = artifact.directory.components
    components["text"] = replace(components["text"], proposal=record)
    return artifact


def test_what_a_file_holds_is_named():
    plain, both = seeded_artifact("qwen35"), seeded_artifact("qwen35", drafters=["dflash2", "mtp"])
    assert (held_drafters(plain), has_proposal_head(plain)) == ((), False)
    assert (held_drafters(both), has_proposal_head(both)) == (("mtp", "dflash2"), True)
    assert "has no mtp drafter; it holds none" in refusal(plain, "mtp")
    assert "has no dflash drafter; it holds mtp and dflash2" in refusal(both, "dflash")


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("mtp", {"architectures": ["Qwen3_5MoeMTP"]}, "mtp.architectures must be ['Qwen3_5MTP'], not"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "must be ['DFlashDraftModel']"),
        ("dflash", {"num_hidden_layers": 3}, "a list of 3"),
        ("dflash", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("dflash", {"sliding_window": 0}, "dflash.sliding_window"),
        ("dflash", {"head_dim": 128}, "but the config asks for"),
        ("dflash", {"rope_parameters": {"rope_theta": 1e4, "rope_type": "yarn"}}, "yarn"),
        ("dflash2", {"dflash_config": None}, "dflash2.dflash_config"),
        ("dflash2", {"dflash_config": OWN | {"target_layer_ids": [0, 2]}}, "which are 0 to 1"),
        ("dflash2", {"dflash_config": OWN | {"target_layer_ids": []}}, "target_layer_ids"),
        ("dflash2", {"dflash_config": OWN | {"mask_token_id": VOCABULARY}}, "from 0 to 127"),
        ("dflash2", {"dflash_config": OWN | {"conv_kernel_size": 3}}, "conv_kernel_size must be 2, not 3"),
        ("dflash2", {"dflash_config": OWN | {"conv_group_size": 48}}, "a divisor of 128"),
        ("dflash2", {"dflash_config": OWN | {"selector_top_k": 8}}, "must be 16"),
        ("dflash2", {"dflash_config": OWN | {"causal_layers": [True]}}, "causal_layers must be a list of 2"),
        ("dflash2", {"dflash_config": OWN | {"causal_layers": [1, "no"]}}, "a list of true and false"),
    ],
)
def test_a_bad_config_gets_one_line(kind, changes, words):
    artifact = seeded_artifact("qwen35", drafters=[kind])
    artifact.directory.components[kind] = Component(DRAFTER_CONFIGS[kind] | changes)
    assert words in refusal(artifact, kind)


@pytest.mark.parametrize(("kind", "rings", "paged"), [("mtp", 0, 1), ("dflash", 4, 1), ("dflash2", 5, 0)])
def test_the_synthetic_27b_declares_each_drafter(kind, rings, paged):
    artifact = synthetic_artifact("qwen38-27b", layers=4, drafters=[kind])
    backend = ReferenceBackend(BackendConfig(8, 1, 248_077, drafts=3))
    model = build_model(artifact, backend.ops)
    plain, drafting = (
        backend.plan(model),
        backend.plan(model, build_drafter(artifact, backend.draft_ops, model, kind, True)),
    )
    token_bytes = 2 * 1024 * 4
    assert drafting.state - plain.state == rings * (2048 + 32) * token_bytes
    assert drafting.page - plain.page == paged * 64 * token_bytes


def test_llama_has_no_mtp():
    assert "only Qwen3.5" in refusal(seeded_artifact("llama", drafters=["mtp"]), "mtp")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (None, "has no proposal head"),
        ({"domain": "hashed"}, "proposal.domain"),
        ({"domain": "indexed"}, "proposal.rows"),
        ({"domain": "full"}, "but the config asks for"),
    ],
)
def test_a_bad_proposal_head_gets_one_line(record, words):
    assert words in refusal(with_proposal(record), "mtp", True)


def test_proposed_ids_must_be_ids():
    artifact = with_proposal({"domain": "indexed", "rows": 128})
    artifact.directory.bindings["proposal/token_ids"] = "final_norm"
    assert "must be different ids" in refusal(artifact, "mtp", True)


def test_a_full_proposal_head_has_a_row_for_each_id():
    artifact, drafts = with_proposal({"domain": "full"}), []
    artifact.directory.bindings["proposal/head"] = "output_head"
    for proposal_head in False, True:
        with started(REFERENCE, artifact, "mtp", proposal_head) as harness:
            harness.backend.submit([harness.forced(TOKEN_IDS, 0, 4)])()
            harness.draft(5)
            drafts.append(harness.backend.read_drafts(0)[:5])
    assert drafts[0] == drafts[1]
    assert len(set(drafts[0])) > 1
