import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.evaluate.perplexity.windows import Window, Windowing


def test_the_default_windows():
    assert Windowing().windows(8872) == [
        Window(0, 1, 4096),
        Window(2048, 4096, 6144),
        Window(4096, 6144, 8192),
        Window(4776, 8192, 8872),
    ]
    assert Windowing().windows(4096) == [Window(0, 1, 4096)]
    assert Windowing().windows(1) == []


@given(st.integers(2, 200), st.integers(2, 40), st.data())
def test_sliding_windows_score_every_token_but_the_first_once(tokens, context, data):
    stride = data.draw(st.integers(1, context - 1))
    windows = Windowing(context, stride).windows(tokens)
    assert [target for window in windows for target in range(window.target_begin, window.end)] == [*range(1, tokens)]
    for window in windows:
        assert 0 <= window.begin < window.target_begin < window.end
        assert window.end - window.begin == min(context, tokens)
        passage = window.of(range(tokens))
        assert passage.token_ids[passage.first_target :] == range(window.target_begin, window.end)
    assert all(window.end - window.target_begin == stride for window in windows[1:-1])
    assert all(window.end - window.target_begin <= stride for window in windows[1:])


@given(st.integers(0, 200), st.integers(2, 40))
def test_disjoint_windows_are_whole_and_back_to_back(tokens, context):
    windows = Windowing(context, disjoint=True).windows(tokens)
    assert [token for window in windows for token in range(window.begin, window.end)] == [
        *range(tokens - tokens % context)
    ]
    assert all((window.target_begin, window.end) == (window.begin + 1, window.begin + context) for window in windows)


@pytest.mark.parametrize(("context", "stride", "flag"), [(1, 1, "context"), (8, 8, "stride"), (8, 0, "stride")])
def test_impossible_windows_are_refused(context, stride, flag):
    with pytest.raises(NinferError, match=f"^--{flag}"):
        Windowing(context, stride)
