"""What the tests of several protocols share."""

import copy
import random

READ_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}
_ODD = [None, True, False, 0, -1, 2, 2**64, 10**350, -0.5, 1e308, "", "a", "\0", "²", "\ud800", "<|im_end|>"]
_ODD += ["required", "function", "assistant", [], [[]], [{}], [None], [1, "a"]]
_ODD += [{}, {"type": []}, {"function": 1}, {"²": 1}, {"1": {}}, {"type": "function"}]


def mutants(body, count):
    """Seeded copies of a body in which a few members are dropped, or replaced by odd values or other parts of it."""
    luck, parts = random.Random(0), [holder[key] for holder, key in _places(body)]
    for _ in range(count):
        mutant = copy.deepcopy(body)
        for _ in range(luck.choice([1, 1, 2, 3])):
            holder, key = luck.choice(list(_places(mutant)) or [(mutant, "content")])
            if luck.random() < 0.15 and holder:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(luck.choice(luck.choice([_ODD, _ODD, parts])))
        yield mutant


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
