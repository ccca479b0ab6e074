"""What the tests of the Messages and Responses routes share."""

import copy

from hypothesis import strategies as st

THOUGHT = "Hm.\n</think>\n\n"
READ_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}},
    "required": ["path"],
}
PAGE_TOKENS = 64


def call(name, /, **arguments):
    """A call as the model writes it."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def mutants(body):
    """Copies of a body in which a few members are dropped, or replaced by odd values or by other parts of it."""
    paths = list(_paths(body))
    odd = [None, True, -1, 0, 2**70, 1.5, "", "<|im_end|>", "\ud800", [], [[]], [None], {}, {"type": []}]
    parts = [_at(body, path) for path in paths]
    words = [part for part in parts if isinstance(part, str)]
    values = st.one_of(st.just(...), *map(st.sampled_from, (odd, parts, words)))
    return st.lists(st.tuples(st.sampled_from(paths), values), min_size=1, max_size=3).map(
        lambda changes: _changed(body, changes)
    )


def _paths(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from _paths(value[key], (*path, key))


def _at(value, path):
    for key in path:
        value = value[key]
    return value


def _changed(body, changes):
    body = copy.deepcopy(body)
    for path, value in changes:
        if path in _paths(body):
            parent = _at(body, path[:-1])
            if value is ...:
                del parent[path[-1]]
            else:
                parent[path[-1]] = copy.deepcopy(value)
    return body
