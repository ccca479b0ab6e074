"""The public names, on a small random model."""

import dataclasses
import json
import re

import jsonschema
import numpy as np
import pytest

import ninfer_cli
from ninfer_cli import Engine, NinferError
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.engine.request.keywords import ChatKeywords, settings_of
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


def test_each_keyword_is_a_setting():
    settings = {field.name for field in dataclasses.fields(Settings)}
    others = {"tools", "trust_media_sources", "logprobs", "prompt_logprobs", "choice", "regex"}
    assert ChatKeywords.__annotations__.keys() - settings == others


def test_an_unknown_keyword_names_the_nearest(engine):
    with pytest.raises(TypeError, match="no option 'max_news'; the nearest is 'max_new'"):
        engine.generate_batch(["Hi"], max_news=1)
    with pytest.raises(TypeError, match="complete has no option 'tools'"):
        engine.complete("Hi", tools=[])


def test_a_batch_gives_what_each_prompt_gives_alone(engine):
    prompts, options = [f"Count to {number}" * (1 + number % 3) for number in range(10)], {"greedy": True}
    own = [{"max_new": 2 + number % 4} for number in range(10)]
    batch = engine.generate_batch(iter(prompts), per_prompt=own, max_new=100, **options)
    assert engine.max_concurrency == 8
    for prompt, limit, together in zip(prompts, own, batch, strict=True):
        alone = engine.generate(prompt, **limit, **options)
        assert (alone.read(), alone.token_ids) == (together.text, together.token_ids)
        assert (len(together.token_ids), together.finish_reason) == (limit["max_new"], "output-limit")


def test_raw_completions_and_logprobs_follow_the_logits_of_transformers():
    path, expected = upstream("tiny-dense")
    ids, lengths = expected["token_ids"], (3, 9, 20)
    with Engine(path, "cpu", max_context=256) as engine:
        prompts = [ids[:length] for length in lengths]
        batch = engine.complete_batch(
            prompts, max_new=1, greedy=True, top_logprobs=3, prompt_logprobs=1, raw_output=True
        )
        spelled = engine._frontend.tokenizer.tokenizer_size
        assert engine.complete(str(expected["text"])).prompt_token_ids == expected["text_token_ids"].tolist()
    for length, generation in zip(lengths, batch, strict=True):
        logits = expected["logits"][length - 1, :spelled].astype(np.float64)
        logprobs, best = logits - np.logaddexp.reduce(logits), np.argsort(-logits)[:3]
        [sampled] = generation.logprobs
        assert generation.prompt_token_ids == ids[:length].tolist()
        assert [token_id for token_id, _ in sampled.best] == best.tolist()
        assert sampled.token_id == best[0]
        assert np.abs(np.array([value for _, value in sampled.best]) - logprobs[best]).max() <= 1e-4
        assert abs(sampled.log_probability - logprobs[best[0]]) <= 1e-4
        assert [one.token_id for one in generation.prompt_logprobs] == ids[1:length].tolist()
        for scored, row in zip(generation.prompt_logprobs, expected["logits"][:, :spelled], strict=False):
            assert abs(scored.log_probability - (row[scored.token_id] - np.logaddexp.reduce(row))) <= 1e-4
            assert scored.best[0][0] == row.argmax()


def test_each_kind_of_grammar_holds_a_random_model(engine):
    own = [
        {"choice": ["yes", "no"]},
        {"regex": r"\d{3}"},
        {"grammar": 'root ::= "a" [bc]'},
        {"grammar": 'start: "x" "y"'},
    ]
    batch = engine.generate_batch(["Hi"] * 4, per_prompt=own, thinking=False)
    assert re.fullmatch(r"(yes|no) \d{3} a[bc] xy", " ".join(generation.text for generation in batch))


def test_the_repetition_penalty_and_min_tokens_reach_the_sampler(engine):
    def tokens(**options):
        return engine.complete_batch([[5, 6, 7]], greedy=True, max_new=40, **options)[0].token_ids

    plain = tokens()
    assert len(set(tokens(repetition_penalty=10))) > len(set(plain))
    assert tokens(repetition_penalty=10, repeat_last_n=0) == plain
    assert len(tokens(stop_token_ids=plain[:1], min_tokens=5)) >= 5 > len(tokens(stop_token_ids=plain[:1]))


@pytest.mark.parametrize(("asked", "kept"), [(None, False), (False, False), (True, {}), ({"top_k": 1}, {"top_k": 1})])
def test_post_thinking_is_a_switch_or_a_dict(asked, kept):
    assert settings_of({"post_thinking": asked}).post_thinking == kept


@pytest.mark.parametrize("slots", [1, 2])
def test_logits_and_an_open_generation_do_not_disturb_each_other(engine, path, slots):
    options = {"thinking": False, "greedy": True, "max_new": 9}
    with Engine(path, "cpu", max_context=64, max_concurrency=slots) as small:
        generation = small.generate("Hi", **options)
        next(generation.chunks())
        REFERENCE.assert_logits(small.logits([5, 6, 7]), engine.logits([5, 6, 7]))
        assert generation.read() == engine.generate("Hi", **options).read()


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        ("Hi", {}, "a list of prompts, not a str"),
        (None, {}, "a list of prompts, not a NoneType"),
        ([{"role": "user", "content": "Hi"}], {}, "index 0: messages must be a non-empty array"),
        (["Hi", "1" * 300], {}, "index 1: the prompt has"),
        (["Hi", "Ho"], {"per_prompt": [{}]}, "a list of 2 dicts"),
        (["Hi"], {"per_prompt": {"seed": 1}}, "a list of 1 dicts"),
    ],
)
def test_a_bad_batch_raises_before_any_work(engine, prompts, options, complaint):
    with pytest.raises(NinferError, match=complaint):
        engine.generate_batch(prompts, progress=lambda *report: pytest.fail("it began"), **options)


@pytest.mark.parametrize("prompt", ["", [], [1.5], ["a", "b"], [[1]], [-1], [VOCABULARY], None])
def test_a_bad_raw_prompt_is_refused(engine, prompt):
    with pytest.raises(NinferError, match=r"empty|token id"):
        engine.complete(prompt)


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
    [
        ({"spec": "eagle"}, "choose one of"),
        ({"spec": "mtp"}, "holds no drafter"),
        ({"spec": None, "draft_tokens": 3}, "needs"),
    ],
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
        ("Hi", {"logprobs": 5}, "top_logprobs takes a number"),
        ("Hi", {"logit_bias": [1]}, "must be a dict"),
        ("Hi", {"tool_choice": {"name": "f"}}, "tool_choice must be one of"),
        ("Hi", {"reasoning_loop": "on"}, "one of off, stop, conclude"),
        ("Hi", {"post_thinking": 0.2}, "post_thinking must be"),
        ("Hi", {"prompt_logprobs": 21}, "from 0 to 20"),
        ("Hi", {"choice": "yes"}, "a list of strings"),
        ("Hi", {"regex": re.compile("a")}, "regex must be a string"),
        ("Hi", {"regex": "a", "choice": ["a"]}, "give only one"),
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
