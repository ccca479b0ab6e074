"""The public names, on a small random model."""

import dataclasses
import inspect
import json

import jsonschema
import numpy as np
import pytest

import ninfer_cli
from ninfer_cli import Engine, NinferError
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.engine.request.settings import Settings
from tests.support.backends import REFERENCE
from tests.support.fixtures import upstream
from tests.text.samples import VOCABULARY, endless_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "endless.ninfer"
    write_artifact(endless_model(), path)
    return path


@pytest.fixture(scope="module")
def engine(path):
    with Engine(path, backend="cpu", max_context=256) as engine:
        yield engine


def test_the_public_names(engine):
    assert all(hasattr(ninfer_cli, name) for name in ninfer_cli.__all__)
    assert not hasattr(ninfer_cli, "Runtime")
    assert (engine.name, engine.max_context, engine.vocab_size) == ("endless", 256, VOCABULARY)
    generation = engine.generate("Hi")
    assert isinstance(generation, ninfer_cli.Generation)
    with generation:
        assert isinstance(next(generation.chunks()), ninfer_cli.Chunk)


def test_generate_offers_every_setting_but_the_servers():
    offered = inspect.signature(Engine.generate).parameters
    assert {field.name for field in dataclasses.fields(Settings)} - offered.keys() == {
        *(
            "logit_bias",
            "top_logprobs",
            "ignore_eos",
            "template_variables",
            "continue_final",
            "cache_prompt",
            "cache_salt",
            "forbidden_tools",
        ),
        *("parse_tools", "tool_choice", "tool_name", "parallel_tool_calls"),
    }


def test_greedy_tokens_follow_the_logits(engine):
    generation = engine.generate("Hi", greedy=True, max_new=8)
    generation.read()
    logits = engine.logits(generation.prompt_token_ids + generation.token_ids[:-1])
    assert logits.shape == (len(generation.prompt_token_ids) + 7, VOCABULARY)
    REFERENCE.assert_greedy(generation.token_ids, logits[-8:, : VOCABULARY - 5])


def test_copies_change_no_token(engine, path):
    options = {"greedy": True, "presence_penalty": 0, "max_new": 120}
    with Engine(path, backend="cpu", max_context=256, spec="auto", draft_tokens=7) as copying:
        fast, plain = (each.generate("Hi", **options) for each in (copying, engine))
        assert (fast.read(), fast.token_ids) == (plain.read(), plain.token_ids)
    assert len(fast._acceptance.by_position) == 7


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"spec": "eagle"}, "choose one of"), ({"spec": "mtp"}, "holds no drafter"), ({"draft_tokens": 3}, "needs")],
)
def test_a_drafter_that_cannot_be_had_is_refused(path, options, complaint):
    with pytest.raises(NinferError, match=complaint):
        Engine(path, backend="cpu", **options)


@pytest.mark.parametrize("options", [{"devices": 2}, {"devices": "0,1"}, {"device": 1, "devices": [0, 1]}])
def test_devices_are_a_list_in_place_of_device(path, options):
    with pytest.raises(NinferError, match="devices"):
        Engine(path, backend="cpu", **options)


def test_upstream_logits():
    path, expected = upstream("tiny-dense")
    with Engine(str(path), "cpu", prefill_chunk=64) as engine:
        assert engine.tokenize(str(expected["text"])) == expected["text_token_ids"].tolist()
        assert engine.detokenize(expected["text_token_ids"]) == str(expected["text"])
        REFERENCE.assert_logits(engine.logits(expected["token_ids"]), expected["logits"])


def test_a_seed_repeats_a_generation(engine):
    options = {"thinking": False, "max_new": 20, "temperature": np.float32(2), "top_k": 0}
    first, other = engine.generate("Hi", **options), engine.generate("Hi", **options)
    again = engine.generate([{"role": "user", "content": "Hi"}], seed=first.seed, **options)
    assert first.read() == "".join(again) != other.read()


def test_one_stop_needs_no_list(engine):
    options = {"thinking": False, "max_new": 20, "seed": 1}
    whole = engine.generate("Hi", **options).read()
    stopped = engine.generate("Hi", stop=whole[6:10], **options)
    assert stopped.read() == whole[: whole.index(whole[6:10])]
    assert stopped.stop_string == whole[6:10]


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        ("Hi", {"temperature": float("nan")}, "temperature must be"),
        ("Hi", {"top_p": "1"}, "top-p must be"),
        ("Hi", {"max_new": 1.5}, "max-new must be"),
        ("Hi", {"seed": -1}, "seed must be"),
        ("Hi", {"stop": ""}, "each stop must be"),
        ("Hi", {"stop_token_ids": [None]}, "a stop token id must be a whole number"),
        ("Hi", {"stop_token_ids": [VOCABULARY]}, "outside the model's vocabulary"),
        ("Hi", {"reasoning_effort": "extreme"}, "choose one of"),
        ("Hi", {"thinking": False, "thinking_budget": 5}, "needs thinking"),
        ("\udc80", {}, "not valid Unicode"),
        ([{"role": "user", "content": b"Hi"}], {}, "holds a bytes"),
        pytest.param("1" * 300, {}, "more than the context of 256", id="long"),
    ],
)
def test_a_bad_argument_raises_before_any_read(engine, prompt, options, complaint):
    with pytest.raises(NinferError, match=complaint):
        engine.generate(prompt, **options)


def test_a_closed_engine_refuses_work(path):
    engine = Engine(path, "cpu")
    unfinished = engine.generate("Hi", thinking=False)
    next(unfinished)
    engine.close()
    engine.close()
    for work in (unfinished.read, lambda: engine.generate("Hi"), lambda: engine.logits([1])):
        with pytest.raises(NinferError, match="closed"):
            work()


def test_a_list_of_texts_is_not_tokenized_as_one(engine):
    with pytest.raises(NinferError, match="one string, not a list"):
        engine.tokenize(["12", "34"])


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_keeps_to_a_json_schema(engine, seed):
    members = {"a": {"type": "string", "maxLength": 4}, "b": {"type": "boolean"}}
    schema = {"type": "object", "properties": members, "required": ["a", "b"], "additionalProperties": False}
    answer = engine.generate("Hi", json_schema=schema, thinking=False, seed=seed).read()
    jsonschema.validate(json.loads(answer), schema)
