"""The text that a client gets fits its grammar, after reasoning too."""

import json
import re
from dataclasses import replace

import pytest
import tokenizers

from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from ninfer_cli.text.prompt.messages import parse_conversation
from tests.engine.request.scripted import END, TOOLS, Model, model, near_model
from tests.support.near_families import FAMILIES

SPACED = r"[ \n]{1,2}[a-c]{1,3}\n"
OFF_LINES = replace(DEFAULT_SYNTAX, think_on_lines=False)


class PaddedModel(Model):
    """Its vocabulary is SentencePiece's kind, whose texts start with a space that is not part of them."""

    def __init__(self):
        pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256) if byte != 32), "▁", "▁▁", "▁a", "▁yes"]
        inner = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True)
        made = tokenizers.Tokenizer(inner)
        made.pre_tokenizer, made.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        config = {"eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
        files = {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
        self._start(files, DEFAULT_SYNTAX)


@pytest.mark.parametrize("regex", [" ?a", " a", "yes|no"])
def test_the_space_that_a_tokenizer_drops_is_not_the_answer_s(regex):
    padded, grammar = PaddedModel(), Grammar("regex", regex)
    texts = {padded.answer("", wanders=True, seed=seed, grammar=grammar).text for seed in range(20)}
    assert texts == {text for text in (" a", "a", "yes", "no") if re.fullmatch(regex, text)}


def test_that_space_stays_where_the_output_continues_a_text():
    padded, settings = PaddedModel(), Settings(thinking=False, max_new=1, continue_final=True)
    script = [padded.tokenizer.token_id("▁yes")]
    begun = parse_conversation([{"role": "assistant", "content": "Well,"}])
    assert padded.run(padded.frontend.prepare_raw(["Well,"], settings), script).text == " yes"
    assert padded.run(padded.frontend.prepare(begun, settings), script).text == " yes"
    assert padded.answer(script, max_new=1).text == "yes"


@pytest.mark.parametrize("regex", [SPACED, "yes|no", "(é🙂)?"])
@pytest.mark.parametrize("settings", [{}, {"thinking": True, "thinking_budget": 5}])
@pytest.mark.parametrize("family", [None, *FAMILIES])
def test_any_tokens_that_are_allowed_spell_a_match(family, regex, settings):
    for seed in range(4):
        outcome = (near_model(family) if family else model()).answer(
            "", wanders=True, seed=seed, grammar=Grammar("regex", regex), **settings
        )
        assert (bool(re.fullmatch(regex, outcome.text)), outcome.reason) == (True, "stop-token"), outcome.text


@pytest.mark.parametrize(("syntax", "thought"), [(DEFAULT_SYNTAX, "Is `</think>` a tag?\n"), (OFF_LINES, "Hm.")])
def test_reasoning_is_free_and_the_answer_keeps_its_own_whitespace(syntax, thought):
    script = f"{thought}</think>\n\n\n ab\n{END}"
    outcome = model(syntax=syntax).answer(script, thinking=True, grammar=Grammar("regex", SPACED))
    assert (outcome.reasoning, outcome.text) == (thought, "\n ab\n")


def test_the_model_cannot_end_before_its_answer():
    outcome = model().answer(f"Hm{END}\n</think> \nno{END}", thinking=True, grammar=Grammar("choice", ("no",)))
    assert (outcome.text, outcome.reason) == ("no", "stop-token")


def test_a_raw_prompt_is_continued_within_the_grammar():
    request = model().frontend.prepare_raw(["Hi"], Settings(grammar=Grammar("regex", " [0-9]{2}")))
    assert model().run(request, f" 4x{END}").text == " 40"


def test_a_grammar_excludes_calls_and_a_begun_answer():
    grammar = Grammar("regex", "a")
    with pytest.raises(GrammarError, match="allows no tool calls"):
        model().prepare(TOOLS, grammar=grammar)
    assert model().answer("b", TOOLS, grammar=grammar, tool_choice="none").text == "a"
    begun = parse_conversation([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}])
    with pytest.raises(GrammarError, match="already begun"):
        model().frontend.prepare(begun, Settings(grammar=grammar, continue_final=True))
