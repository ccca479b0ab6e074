"""Toy prompts for tests of the prefix cache."""

import random

from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import following
from tests.golden.models import VOCABULARY
from tests.support.backends import finish

GREEDY = Sampling()
OPENER = [1, 2, 3]


def text(length, seed):
    return random.Random(seed).choices(range(4, VOCABULARY), k=length)


def ask(runtime, prompt, breakpoints=(), limit=5, **options):
    sequence = runtime.add(prompt, GREEDY, limit, breakpoints=breakpoints, **options)
    finish(runtime, sequence)
    runtime.release(sequence)
    assert sequence.tokens[-1] == following(sequence.tokens[:-1])
    return sequence
