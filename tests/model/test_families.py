"""A new family takes two classes, and no change to the rest of the source."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli import Engine, NinferError
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families import SCHEMAS
from ninfer_cli.artifact.families.config import attention_sizes
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.families.weights import Kind, mlp, projection, whole
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, layer_count
from ninfer_cli.model.decoder import DecoderLayer, Family, SelfAttention, rotary_attention
from ninfer_cli.model.families import FAMILIES
from ninfer_cli.model.presets import Presets
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.text.output.syntax import Syntax
from tests.support.checkpoints import LLAMA, random_tensors, write_checkpoint

TOY = {key: value for key, value in LLAMA.items() if key != "rope_theta"} | {
    "architectures": ["ToyForCausalLM"],
    "model_type": "toy",
    "rope_base": LLAMA["rope_theta"],
}


class ToySchema(FamilySchema):
    """Llama with other names, and with norms that are stored halved."""

    name = "Toy"
    model_types = {"ToyForCausalLM": "toy"}  # noqa: RUF012

    def mixer_config(self, settings):
        return {**attention_sizes(settings, 32), "rope_base": settings.real("rope_base")}

    def layers(self, config):
        hidden, keys = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
        rows = {"query": hidden, "key": keys, "value": keys, "output": hidden}
        layer = [
            whole("input_norm", "input_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
            *(projection(f"attention/{role}", f"mixer.{role[0]}_proj", rows[role], hidden) for role in rows),
            whole("second_norm", "post_attention_layernorm.weight", Kind.NORM_FACTOR, (hidden,)),
            *mlp(config, "mlp_input", "mlp_product"),
        ]
        return [layer] * config["num_hidden_layers"]


class Toy(Family):
    schema = ToySchema
    presets = Presets(Sampling(temperature=0.25), Sampling(temperature=0.125, top_k=7))
    syntax = Syntax(think_open="[THINK]", think_close="[/THINK]")

    def read_config(self, fields):
        attention = AttentionConfig.read(fields, fields.real("rope_base"))
        return DecoderConfig.read(fields, [attention] * layer_count(fields))

    def layer(self, ops, weights, config, mixer):
        first, second = (self.norm(ops, weights, config, name) for name in ("input_norm", "second_norm"))
        attention = SelfAttention(
            ops, weights.under("attention"), config.hidden_size, rotary_attention(mixer, config.eps)
        )
        return DecoderLayer(ops, weights, config, first, attention, second)

    def norm(self, ops, weights, config, name):
        return ops.norm(2 * weights.values(name, config.hidden_size), config.eps)


@pytest.fixture
def checkpoint(tmp_path):
    tensors = {
        name.replace("self_attn", "mixer"): values / 2 if values.ndim == 1 else values
        for name, values in random_tensors(LLAMA).items()
    }
    write_checkpoint(tmp_path / "toy", TOY, tensors)
    return tmp_path / "toy"


@pytest.fixture
def registered():
    SCHEMAS.append(ToySchema())
    FAMILIES.append(Toy())
    yield
    del SCHEMAS[-1], FAMILIES[-1]


@pytest.fixture
def toy(ninfer, checkpoint, registered):
    ninfer.succeeds("convert", checkpoint, checkpoint.with_suffix(".ninfer"), "--recipe", "bf16")
    return checkpoint.with_suffix(".ninfer")


def test_a_registered_family_converts_and_runs(ninfer, toy, tmp_path):
    write_checkpoint(tmp_path / "llama", LLAMA)
    ninfer.succeeds("convert", tmp_path / "llama", tmp_path / "llama.ninfer", "--recipe", "bf16")
    with Engine(toy, backend="cpu") as ours, Engine(tmp_path / "llama.ninfer", backend="cpu") as twin:
        expected = twin.logits(range(1, 20))
        assert expected.std() > 0.1
        assert np.array_equal(ours.logits(range(1, 20)), expected)


def test_requests_take_the_family_s_presets_and_syntax(toy):
    with Artifact.open(toy) as artifact:
        frontend = Frontend.of(artifact, None, RuntimeOptions())
    assert replace(frontend.prepare_raw(["a"], Settings()).sampling, seed=0) == replace(Toy.presets.answering, seed=0)
    assert frontend.tokenizer.syntax is Toy.syntax


def test_an_unknown_checkpoint_is_refused_with_the_registered_names(ninfer, checkpoint, tmp_path):
    refusal = ninfer.fails("convert", checkpoint, tmp_path / "toy.ninfer")
    assert re.search("the architecture 'ToyForCausalLM'; only plain Qwen3.5.*Llama.*Qwen3.* models", refusal)


def test_an_unknown_artifact_is_refused_with_the_registered_names(toy, monkeypatch):
    monkeypatch.setattr("ninfer_cli.model.families.FAMILIES", FAMILIES[:-1])
    with pytest.raises(NinferError, match=r"\(Qwen3.5, Llama, Qwen2, Qwen3, .*\), not \['ToyForCausalLM"):
        Engine(toy, backend="cpu")
