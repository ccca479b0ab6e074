import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.tokens.tokenizer import MAX_TEXT_CHARACTERS, Detokenizer, Tokenizer
from tests.text.samples import quick, resources, token, tokenizer

CONTROLS = ["<|im_end|>", "<|im_start|>", "<think>", "</think>"]
tricky_text = st.lists(st.text(max_size=4) | st.sampled_from([*CONTROLS, "<", "<|im_", "end|>", "🙂"])).map("".join)


def library():
    return tokenizers.Tokenizer.from_buffer(resources()["tokenizer.json"])


@quick
@given(tricky_text)
def test_encodes_as_the_library_does_and_round_trips(text):
    ids = tokenizer().encode(text)
    assert ids == library().encode(text).ids
    assert tokenizer().decode(ids) == text


@quick
@given(tricky_text)
def test_plain_text_is_encoded_as_if_there_were_no_control_tokens(text):
    bare = tokenizers.Tokenizer.from_str(json.dumps(json.loads(resources()["tokenizer.json"]) | {"added_tokens": []}))
    assert tokenizer().encode(tokenizer().as_plain(text)) == bare.encode(text).ids


def test_a_text_past_the_limit_is_refused_unread():
    with pytest.raises(NinferError, match="longer than the limit"):
        tokenizer().encode("a" * (MAX_TEXT_CHARACTERS + 1))


def test_tags_can_be_kept_while_special_tokens_become_text():
    ids = tokenizer().encode(tokenizer().as_plain("</think><|im_end|>", keep_tags=True))
    assert ids[0] == token("</think>")
    assert token("<|im_end|>") not in ids


def test_a_normalised_control_token_can_be_plain_too():
    document = json.loads(resources()["tokenizer.json"])
    for added in document["added_tokens"]:
        added["normalized"] = True
    normalised = Tokenizer(resources(tokenizer=document).get)
    assert normalised.tokenizer_size == tokenizer().tokenizer_size
    assert normalised.encode("<|im_end|>") == [token("<|im_end|>")]
    assert token("<|im_end|>") not in normalised.encode(normalised.as_plain("<|im_end|>"))


def test_truncation_stored_in_the_file_is_not_applied():
    stored = library()
    stored.enable_truncation(3)
    assert len(Tokenizer(resources(tokenizer=json.loads(stored.to_str())).get).encode("1 2 3 4 5")) == 9


def test_an_emoji_split_over_tokens_comes_whole():
    stream = Detokenizer(tokenizer(), keep_special=False)
    assert [stream.feed(token_id) for token_id in tokenizer().encode("🙂")] == ["", "", "", "🙂"]


def test_a_lone_byte_is_replaced_at_once():
    lone = next(token_id for token_id in range(256) if tokenizer().token_bytes(token_id) == b"\x80")
    stream = Detokenizer(tokenizer(), keep_special=False)
    assert [stream.feed(lone), stream.feed(token("a")), stream.feed(token("<|im_start|>"))] == ["\ufffd", "a", ""]


@quick
@given(st.lists(st.integers(0, 506)))
def test_any_ids_decode_as_the_library_does(ids):
    assert tokenizer().decode(ids) == library().decode(ids, skip_special_tokens=False)


def test_sentencepiece_spaces_and_byte_fallback():
    pieces = ["▁", "a", "▁a", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    llama = Tokenizer({"tokenizer.json": inner.to_str().encode()}.get)
    assert llama.encode("a aé") == [2, 2, 3, 4]
    assert llama.decode([2, 2, 3, 4]) == "a aé"


def test_tokens_that_only_the_config_has_are_public():
    count = tokenizer().tokenizer_size
    extra = {str(count + 1): {"content": "<b>"}, str(count): {"content": "<|a|>", "special": True}}
    extended = Tokenizer(resources(tokenizer_config={"added_tokens_decoder": extra}).get)
    assert extended.tokenizer_size == count + 2
    assert extended.encode("<|a|><b>") == [count, count + 1]
    assert extended.special_ids - tokenizer().special_ids == {count}


@pytest.mark.parametrize(
    ("config", "expected"),
    [({"eos_token_id": 7}, {7}), ({"eos_token_id": [7, 8]}, {7, 8}), ({"eos_token_id": []}, set()), (None, set())],
)
@pytest.mark.parametrize("eos", ["<|im_end|>", "<|endoftext|>", "a"])
def test_the_stated_ends_the_tokenizers_eos_and_the_end_of_a_turn_all_stop(config, expected, eos):
    files = resources(generation_config=config, tokenizer_config={"eos_token": eos})
    assert Tokenizer(files.get).stop_ids == {*expected, token(eos), token("<|im_end|>")}


def test_of_a_key_that_a_resource_repeats_the_last_counts():
    files = {**resources(), "generation_config.json": b'{"eos_token_id": 7, "eos_token_id": 8}'}
    assert Tokenizer(files.get).stop_ids & {7, 8} == {8}


@pytest.mark.parametrize(
    ("stem", "document"),
    [
        ("tokenizer", None),
        ("tokenizer", {"model": 3}),
        ("tokenizer_config", []),
        ("tokenizer_config", {"added_tokens_decoder": {"9999": {"content": "<gap>"}}}),
        ("tokenizer_config", {"added_tokens_decoder": {"-1": {"content": "x"}}}),
        ("tokenizer_config", {"added_tokens_decoder": [1]}),
        ("generation_config", {"eos_token_id": "2"}),
        ("generation_config", {"eos_token_id": [9999]}),
    ],
)
def test_a_damaged_resource_is_named(stem, document):
    with pytest.raises(NinferError, match=rf"{stem}\.json is unusable"):
        Tokenizer(resources(**{stem: document}).get)
