"""The crossover follows the times of passes, on a clock that the test moves."""

import pytest

from ninfer_cli.ops.cuda.offload.crossover import MAX_TOKENS, MIN_TOKENS, REMEMBERED_PASSES, Crossover


class Passes:
    """Streaming all uncached experts takes a second."""

    def __init__(self):
        self.now = 0.0
        self.crossover = Crossover(1.0, lambda: self.now)

    def submit(self, tokens, seconds):
        def read():
            self.now += seconds
            return tokens

        return self.crossover.timed(tokens, lambda: read)

    def run(self, *passes):
        for tokens, seconds in passes:
            self.now += 60  # The user is thinking.
            assert self.submit(tokens, seconds)() == tokens
        return self.crossover.tokens


@pytest.mark.parametrize(
    ("passes", "tokens"),
    [
        ([], MAX_TOKENS),
        ([(300, 0.9), (900, 0.99)], MAX_TOKENS),
        ([(300, 5)], MAX_TOKENS),
        ([(300, 1.1), (500, 1.2), (200, 0.8)], 500),
        ([(300, 1.1), (500, 1.2), (250, 1.1)], 300),
        ([(MIN_TOKENS - 1, 9)] * 3, MAX_TOKENS),
        ([(300, 1.1)] * 2 + [(600, 1.1)] * (REMEMBERED_PASSES - 2), 300),
        ([(300, 1.1)] * 2 + [(600, 1.1)] * (REMEMBERED_PASSES - 1), MAX_TOKENS),
    ],
)
def test_it_falls_to_where_two_passes_lost_to_streaming_and_rises_when_they_are_forgotten(passes, tokens):
    assert Passes().run(*passes) == tokens


def test_a_queued_pass_is_not_charged_for_the_one_before_and_is_timed_once():
    passes = Passes()
    for read in [passes.submit(300, 0.9) for _ in range(3)]:
        assert read() == read() == 300
    assert (passes.crossover.tokens, passes.now) == (MAX_TOKENS, pytest.approx(2.7))
