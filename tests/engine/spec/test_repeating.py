"""`--spec auto` keeps the passes of plain decoding wherever other passes would round differently."""

import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import toy_runtime
from tests.support.backends import finish

AUTO = Speculation("auto")


def passes_of_a_batch(speculation, repeatable):
    with toy_runtime(slots=2, speculation=speculation) as runtime:
        sequences = [runtime.add([5, limit], Sampling(), limit) for limit in (20, 30, 70)]
        sequences[-1].repeatable = repeatable
        while unfinished := [each for each in sequences if each.remaining]:
            runtime.step()
            for sequence in unfinished:
                if not sequence.remaining:
                    runtime.release(sequence)
        return runtime.backend.passes


def test_a_repeatable_sequence_gets_drafts_only_once_it_is_alone():
    plain, drafted = passes_of_a_batch(None, True), passes_of_a_batch(AUTO, True)
    together = max(at for at, lengths in enumerate(plain) if len(lengths) > 1) + 1
    assert drafted[:together] == plain[:together]
    assert len(drafted) < len(plain)
    assert passes_of_a_batch(AUTO, False)[:together] != plain[:together]
    assert passes_of_a_batch(Speculation("mtp"), True)[:together] != plain[:together]


@pytest.mark.parametrize("end", range(41, 53))
def test_the_next_turn_resumes_where_it_would_without_drafts(end):
    def reused(speculation):
        with toy_runtime(prefix_cache=True, speculation=speculation) as runtime:
            first = runtime.add([5] * 20 + [6] * 20, Sampling(), 100)
            while len(first.tokens) < end:
                runtime.step()
            runtime.release(first, end)
            second = runtime.add([*first.tokens, 7, 7], Sampling(), 1)
            finish(runtime, second)
            return second.reused

    assert reused(AUTO) == reused(None)
