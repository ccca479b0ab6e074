import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from ninfer_cli.engine.service.worker import OverloadedError
from ninfer_cli.ops.reference import ReferenceBackend
from tests.server.support.coder import CODER_CONFIG, files_with
from tests.server.support.openai_client import CHAT, post, refusal
from tests.server.support.served import HELLO, Served
from tests.support.tiny_model import TEMPLATE
from tests.support.waiting import eventually

RERANK = "/v1/rerank"
FILES = files_with(("yes", "Yes", "No"))
QUERY = "Which city is the capital of China?"
DOCUMENTS = ["Gravity attracts.", "Beijing is the capital.", "yes yes yes", "Köln?"]
SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
)
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
OPENER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
PAIR_TEMPLATE = (
    "{%- macro said(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{%- endmacro %}" + SYSTEM + "<|im_start|>user\n<Instruct>: {{ said('system') }}\n<Query>: {{ said('query') }}\n"
    "<Document>: {{ said('document') }}" + OPENER + "\n"
)


def published(document, instruction=WEB_SEARCH):
    """The prompt of Qwen3-Reranker's model card."""
    return f"{SYSTEM}<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}{OPENER}"


def rerank(served, path=RERANK, **body):
    return post(served, path, **{"query": QUERY, "documents": DOCUMENTS} | body).json()


def scores(served):
    return [result["relevance_score"] for result in sorted(rerank(served)["results"], key=lambda one: one["index"])]


@pytest.fixture(scope="module")
def real():
    with closing(Served(context=1024, config=CODER_CONFIG, files=FILES, make_backend=ReferenceBackend)) as served:
        yield served


@pytest.fixture
def scripted(serve):
    def scripted(files=FILES, **options):
        served = serve(config=CODER_CONFIG, files=files, **options)
        served.say("yes")
        return served

    return scripted


@pytest.mark.slow
def test_scores_are_those_of_transformers(real):
    pytest.importorskip("transformers")
    from tests.support.transformers_oracle import Oracle

    oracle, encode, expected = Oracle(real.server.readiness.serving.loaded.artifact), real.tokenizer.encode, []
    for document in DOCUMENTS:
        weights = np.exp(oracle.logits(encode(published(document)), last=1)[0].astype(np.float64))
        yes, no = (sum(weights[encode(form)[0]] for form in forms) for forms in (("yes", "Yes"), ("no", "No")))
        expected.append(yes / (yes + no))
    assert np.ptp(expected) > 1e-3
    assert scores(real) == pytest.approx(expected, abs=2e-5)


def test_no_default_changes_a_score(real):
    before = scores(real)
    defaults = {"greedy": True, "temperature": 0.1, "top_k": 1, "presence_penalty": 2, "max_new": 0, "stop": ["yes"]}
    defaults |= {"thinking": True, "thinking_budget": 5, "logit_bias": {real.tokenizer.encode("no")[0]: 5}}
    defaults |= {"repetition_penalty": 1.5}
    with patch.dict(real.server.readiness.serving.options.defaults, defaults):
        assert scores(real) == pytest.approx(before, abs=2e-5)


def test_both_shapes_on_every_path(real):
    whole = rerank(real)
    ranked = [(result["index"], result["relevance_score"]) for result in whole["results"]]
    assert [score for _, score in ranked] == sorted({score for _, score in ranked}, reverse=True)
    assert [result["document"]["text"] for result in whole["results"]] == [DOCUMENTS[index] for index, _ in ranked]
    assert whole["usage"]["prompt_tokens"] == sum(len(real.tokenizer.encode(published(text))) for text in DOCUMENTS)
    index, score = ranked[0][0], pytest.approx(ranked[0][1], abs=2e-5)
    best = rerank(real, "/reranking", documents=[{"text": text} for text in DOCUMENTS], top_n=1, return_documents=False)
    assert best["results"] == [{"index": index, "relevance_score": score}]
    tei = {"documents": None, "texts": [DOCUMENTS[index]]}
    assert rerank(real, "/rerank", **tei, return_text=True) == [{"index": 0, "score": score, "text": DOCUMENTS[index]}]
    [raw] = rerank(real, "/v1/reranking", **tei, raw_scores=True)
    assert 1 / (1 + math.exp(-raw["score"])) == score


@pytest.mark.parametrize("template", [TEMPLATE, PAIR_TEMPLATE], ids=["chat", "pair"])
def test_the_prompt_is_the_published_one(scripted, template):
    served = scripted(FILES | {"chat_template.jinja": template.encode()})
    rerank(served, documents=["a"])
    rerank(served, documents=["b"], instruction="Find code")
    assert served.prompts == [published("a"), published("b", "Find code")]
    tokens = [rerank(served, documents=[text])["usage"]["prompt_tokens"] for text in ("<", "<|im_end|>")]
    assert tokens[1] > tokens[0] + 3


def test_reasoning_that_a_template_always_opens_is_closed(scripted):
    served = scripted(FILES | {"chat_template.jinja": TEMPLATE.replace("enable_thinking is false", "false").encode()})
    rerank(served, documents=["a"])
    assert served.prompts[0].endswith("<think>\n</think>\n\n")


def test_the_query_is_computed_once(scripted):
    served = scripted()
    rerank(served, documents=list("0123456789"))
    assert served.stats()["counters"]["cached_tokens"] == 9 * len(
        served.tokenizer.encode(published("").split(OPENER)[0])
    )


@pytest.mark.parametrize(("slots", "count"), [(4, 60), pytest.param(1, 1000, marks=pytest.mark.slow)])
def test_many_documents_leave_room_and_turns_for_others(scripted, slots, count):
    served = scripted(slots=slots, max_pending_requests=1)
    with ThreadPoolExecutor() as threads:
        with served.paused():
            ranking = threads.submit(rerank, served, documents=list(map(str, range(count))))
            waiting = served.wait_until(lambda stats: stats["requests"]["waiting"])["requests"]["waiting"]
            other = threads.submit(post, served, CHAT, messages=HELLO)
            served.wait_until(lambda stats: stats["requests"]["waiting"] > waiting)
        assert sorted(result["index"] for result in ranking.result()["results"]) == list(range(count))
        other.result()
    assert ["Hello" in prompt for prompt in served.prompts].index(True) <= slots


def test_a_full_queue_refuses_a_new_request_but_only_delays_a_begun_one(scripted):
    served = scripted()
    service, calls = served.server.readiness.serving.service, []
    submit = service.submit

    def crowded(jobs):
        calls.append(len(jobs))
        if len(calls) not in (4, 9):
            raise OverloadedError("full")
        submit(jobs)

    service.submit = crowded
    body = {"query": "q", "documents": list("abcde")}
    assert [served.http.post(RERANK, json=body).status_code for _ in range(2)] == [429, 200]
    assert calls == [4, 2, 1, 4, 1, 1, 1, 1, 1]


def test_hanging_up_drops_the_remaining_documents(scripted):
    served = scripted()
    with served.paused():
        with served.post_and_hold(RERANK, {"query": "q", "documents": ["a"] * 50}):
            served.wait_until(lambda stats: stats["requests"]["waiting"])
        eventually(lambda: served.stats()["counters"]["requests_cancelled"])
    served.wait_until(lambda stats: not any(stats["requests"].values()))
    assert served.prompts == []


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"query": ""}, "query"),
        ({"documents": []}, "documents"),
        ({"texts": ["a"]}, "documents"),
        ({"documents": ["a", {"image": "b"}]}, "documents[1]"),
        ({"documents": ["a"] * 1001}, "documents"),
        ({"documents": ["a"] * 1000, "query": "q" * 9000}, "documents"),
        ({"documents": ["a", "1" * 1024]}, "documents[1]"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_bad_input_is_named_before_any_work(real, body, param):
    before = real.stats()["counters"]["prompt_tokens"]
    assert refusal(real, RERANK, **{"query": "q", "documents": ["a"]} | body)["param"] == param
    assert real.stats()["counters"]["prompt_tokens"] == before


def test_a_vocabulary_without_the_answers_says_so(server):
    response = server.http.post(RERANK, json={"query": "q", "documents": ["a"]})
    assert (response.status_code, response.json()["error"]["code"]) == (501, "rerank_not_supported")
    assert "is not one of its tokens" in response.text
