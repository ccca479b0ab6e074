import pytest

from tests.server.support.openai_client import TOOLS, chat, post, refusal, rendered
from tests.server.support.served import HELLO, events


def complete(server, **body):
    return post(server, "/completion", **{"prompt": "Once", **body}).json()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("abcd", "eos", "", False)),
        ({"stop": ["c"]}, ("ab", "word", "c", False)),
        ({"n_predict": 1}, ("a", "limit", "", False)),
        ({"n_predict": 0}, ("", "limit", "", False)),
        ({"prompt": [1] * 4094}, ("ab", "limit", "", True)),
    ],
)
def test_how_a_completion_ends(server, body, expected):
    server.say([*"abcd"])
    result = complete(server, **body)
    assert (result["content"], result["stop_type"], result["stopping_word"], result["truncated"]) == expected
    assert (result["stop"], result["tokens"]) == (True, [])


def test_a_stream_adds_up_to_the_whole_and_has_no_done(server):
    server.say("a dog, é")
    whole = complete(server, return_tokens=True, n_probs=1)
    assert whole["tokens"] == server.tokenizer.encode("a dog, é<|im_end|>")
    assert (whole["prompt"], whole["model"], whole["tokens_predicted"]) == ("Once", "tiny", len(whole["tokens"]))
    asked = {"stream": True, "n_probs": 1, "return_progress": True, "timings_per_token": True}
    *frames, last = [data for _, data in events(post(server, "/completions", prompt="Once", **asked).text)]
    assert frames[0]["prompt_progress"]["total"] == whole["tokens_evaluated"]
    assert "".join(data["content"] for data in [*frames, last]) == whole["content"]
    assert [id for data in frames for id in data["tokens"]] == whole["tokens"]
    logprobs = [entry for data in frames for entry in data.get("completion_probabilities", ())]
    assert logprobs == whole["completion_probabilities"]
    assert [data["stop"] for data in [*frames, last]] == [False] * len(frames) + [True]
    assert frames[-1]["timings"]["predicted_n"] == last["timings"]["predicted_n"] == whole["tokens_predicted"]


def test_sampling_fields_arrive_and_are_reported(server):
    asked = {"temperature": 0.5, "top_k": 40, "top_p": 0.25, "min_p": 0.125, "seed": 9, "n_predict": 3, "stop": ["x"]}
    asked |= {"presence_penalty": 1.0, "frequency_penalty": -1.0, "ignore_eos": True}
    assert asked.items() <= complete(server, **asked)["generation_settings"].items()
    assert len({complete(server, seed=-5)["generation_settings"]["seed"] for _ in range(2)}) == 2


def test_several_results_are_an_array_and_fields_can_be_picked(server):
    fields = ["prompt", "generation_settings/seed", "missing", "stop/deeper"]
    results = complete(server, prompt=["a", "b"], n_cmpl=2, seed=0, response_fields=fields)
    assert results == [{"prompt": prompt, "generation_settings/seed": seed} for prompt in "ab" for seed in (0, 1)]


def test_tokenize_and_back(server):
    text = "café <|im_end|>"
    special = post(server, "/tokenize", content=text).json()["tokens"]
    plain = post(server, "/tokenize", content=text, parse_special=False).json()["tokens"]
    assert special[-1] in server.tokenizer.stop_ids
    assert special[-1] not in plain
    assert [post(server, "/detokenize", tokens=ids).json()["content"] for ids in (special, plain, [])] == [
        text,
        text,
        "",
    ]
    pieces = post(server, "/tokenize", content="aé", with_pieces=True).json()["tokens"]
    assert [piece["piece"] for piece in pieces] == ["a", [0xC3], [0xA9]]
    assert [piece["id"] for piece in pieces] == server.tokenizer.encode("aé")


@pytest.mark.parametrize("token", [-1, 10**6, 10**30, "a", True])
def test_an_id_outside_the_vocabulary_is_refused(server, token):
    assert refusal(server, "/detokenize", tokens=[token])["param"].startswith("tokens")


def test_apply_template_gives_the_prompt_that_chat_runs_even_past_the_context(server):
    chat(server, tools=TOOLS, reasoning_effort="low")
    assert server.prompts == [rendered(server, tools=TOOLS, reasoning_effort="low")]
    assert "\x01" * 5000 in rendered(server, [{"role": "user", "content": "\x01" * 5000}])


@pytest.mark.parametrize("path", ["/chat/completions/input_tokens", "/v1/chat/completions/input_tokens"])
def test_a_chat_s_input_tokens_are_counted_also_past_the_context(server, path):
    counted = post(server, path, messages=HELLO, tools=TOOLS).json()["input_tokens"]
    assert counted == chat(server, tools=TOOLS).usage.prompt_tokens
    long = [{"role": "user", "content": "1" * 5000}]
    error = refusal(server, "/chat/completions", messages=long)
    assert (error["code"], error["type"], error["n_ctx"]) == (
        "context_length_exceeded",
        "exceed_context_size_error",
        4096,
    )
    assert post(server, path, messages=long).json()["input_tokens"] == error["n_prompt_tokens"] > 5000


def test_responses_and_messages_answer_without_v1(server):
    response = post(server, "/responses", input="Hello").json()
    assert server.http.get(f"/responses/{response['id']}").json()["output"] == response["output"]
    counts = (
        post(server, "/responses/input_tokens", input="Hello"),
        post(server, "/messages/count_tokens", messages=HELLO, enable_thinking=True),
    )
    assert {count.json()["input_tokens"] for count in counts} == {response["usage"]["input_tokens"]}
    assert server.http.post("/messages", json={}).json()["type"] == "error"


def test_completions_have_a_fingerprint(server):
    prints = {chat(server, stream=stream).system_fingerprint for stream in (False, True)}
    prints.add(post(server, "/v1/completions", prompt="a").json()["system_fingerprint"])
    assert prints == {f"ninfer-{server.http.get('/health').json()['version']}-bf16-{server.runtime.kv_dtype}"}
