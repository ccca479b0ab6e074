"""Where default sampling comes from, and when its penalties apply."""

import json

import pytest

from ninfer_cli.artifact.synthetic.text import text_resources
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.model.families.qwen35 import QWEN35_PRESETS
from ninfer_cli.model.presets import GENERAL_PRESETS
from ninfer_cli.ops.batch import MAX_BIASES, Sampling
from ninfer_cli.ops.reference.backend import ReferenceBackend
from ninfer_cli.text.prompt.messages import from_prompt
from tests.support.random_models import random_artifact
from tests.support.tiny_model import tiny_model
from tests.text.samples import CONFIG, resources

QWEN_THINKING = Sampling(temperature=1.0, top_p=0.95, top_k=20)
QWEN_ANSWERING = Sampling(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)
GENERAL = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05)


def frontend(presets=QWEN35_PRESETS, **stated):
    return Frontend(resources(generation_config=stated).get, presets=presets)


def chat(frontend, tools=None, **settings):
    return frontend.prepare(from_prompt("Hi", tools), Settings(seed=0, **settings)).sampling


def test_qwens_presets_are_for_qwen():
    qwen, llama = (Frontend.of(one, None, RuntimeOptions()) for one in (tiny_model(), random_artifact(CONFIG, "bf16")))
    assert [chat(qwen), chat(qwen, thinking=False)] == [QWEN_THINKING, QWEN_ANSWERING]
    assert [chat(llama), chat(llama, thinking=False)] == [GENERAL, GENERAL]


def test_given_values_beat_the_preset():
    assert chat(frontend(), thinking=False, top_k=0, presence_penalty=0) == Sampling(temperature=0.7, top_p=0.8)
    assert chat(frontend(), greedy=True, temperature=2, top_k=500) == Sampling(top_p=0.95, top_k=500)


@pytest.mark.parametrize(
    "settings", [{"greedy": True}, {"temperature": 0}, {"json_schema": {"type": "object"}}, {"tools": [{"name": "f"}]}]
)
def test_an_argmax_json_and_calls_take_only_a_penalty_that_is_named(settings):
    assert chat(frontend(), thinking=False, **settings).presence_penalty == 0
    assert chat(frontend(), thinking=False, presence_penalty=1, **settings).presence_penalty == 1


def test_a_raw_completion_takes_only_a_penalty_that_is_named():
    named = [frontend().prepare_raw(["Hi"], Settings(presence_penalty=one)) for one in (None, 1)]
    assert [request.sampling.presence_penalty for request in named] == [0, 1]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"temperature": 0.6, "top_p": 0.9}, Sampling(temperature=0.6, top_p=0.9, top_k=40, min_p=0.05)),
        ({"do_sample": False, "top_k": -1, "min_p": 0}, Sampling(top_p=0.95)),
        ({"temperature": "hot", "top_p": 7, "top_k": True, "min_p": None}, GENERAL),
    ],
)
def test_a_models_own_file_beats_its_family(stated, expected):
    assert chat(frontend(GENERAL_PRESETS, **stated)) == expected


def test_qwens_own_file_speaks_of_thinking_and_an_edited_one_of_both():
    stock, edited = (frontend(temperature=temperature, top_k=20, top_p=0.95) for temperature in (0.6, 0.3))
    assert (chat(stock).temperature, chat(stock, thinking=False)) == (0.6, QWEN_ANSWERING)
    assert [chat(edited, thinking=thinking).temperature for thinking in (True, False)] == [0.3, 0.3]


@pytest.mark.parametrize("raw", [False, True])
def test_a_suppressed_token_is_never_sampled_even_if_it_is_favoured(raw):
    def sampled(frontend, **more):
        settings = Settings(greedy=True, max_new=4, **more)
        request = frontend.prepare_raw(["Hi"], settings) if raw else frontend.prepare(from_prompt("Hi"), settings)
        reply = Reply(runtime, request)
        while reply.finish_reason is None:
            for _, token_id in runtime.step():
                reply.take(token_id)
                yield token_id

    options = RuntimeOptions(max_context=128)
    runtime = Runtime(
        random_artifact(CONFIG, "bf16"), options, frontend().tokenizer.tokenizer_size, make_backend=ReferenceBackend
    )
    usual = list(sampled(frontend()))
    others = list(sampled(frontend(suppress_tokens=usual), logit_bias={usual[0]: 100}))
    assert (len(others), set(others) & set(usual)) == (4, set())


@pytest.mark.parametrize(("stated", "ids"), [(None, []), (7, []), ("7", []), ([7, 7, -1, 10**9, "8", True, [9]], [7])])
def test_only_token_ids_are_suppressed(stated, ids):
    assert [token_id for token_id, _ in chat(frontend(suppress_tokens=stated)).biases] == ids


def test_suppressed_tokens_leave_room_for_a_requests_own_biases():
    stated = json.dumps({"suppress_tokens": list(range(1100))}).encode()
    large = Frontend((text_resources(1280) | {"generation_config.json": stated}).get)
    biases = dict(chat(large, logit_bias={1200: 5}, min_tokens=1, stop_token_ids=[1201]).biases)
    assert (biases[1200], len({*biases, *large.tokenizer.stop_ids, 1201})) == (5, MAX_BIASES)
