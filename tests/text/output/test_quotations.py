"""Quoted markers are hidden from the parsers wherever their tokens end, and come back whole."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.text.output.quotations import Quotations
from ninfer_cli.text.output.turn import TurnPart
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support import far_text

MARKERS = ("<|end|>", "<|start|>")
ORDINARY_ID = 0


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    words=st.lists(st.sampled_from([*MARKERS, "<|", "end", "|>", ">", "é"]), max_size=8),
    cuts=st.lists(st.integers(0, 40), max_size=12),
)
def test_only_a_marker_s_own_token_is_seen(words, cuts):
    tokenizer, text = Tokenizer(far_text.resources("harmony").get), "".join(words)
    quotations, end = Quotations(tokenizer, MARKERS), MARKERS[0]
    pieces = [quotations.hide(ORDINARY_ID, text[start:stop]) for start, stop in pairwise([0, *sorted(cuts), None])]
    seen = "".join(pieces) + quotations.hide(tokenizer.token_id(end), end)
    assert [seen.count(marker) for marker in MARKERS] == [1, 0]
    assert quotations.restore(TurnPart(seen, seen)) == TurnPart(text + end, text + end)
