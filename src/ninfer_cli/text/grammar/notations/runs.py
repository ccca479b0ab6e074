"""Finds the runs of characters that llguidance's lexer may read in one piece.

A recursive GBNF grammar reaches llguidance a character at a time, since its lexer takes the longest match and never
backs up. A mask inside a string then costs a walk over the whole vocabulary. A run such as `[^"]+` needs no walk,
and is exact if nothing else that the grammar allows at the same place can start with the same byte.
"""

from collections import defaultdict
from collections.abc import Mapping

from ninfer_cli.text.grammar.notations.tree import Characters, Choice, Node, Reference, Repeat, Series, Text, Tree

MAX_STEPS = 500_000
"""After this much work the search gives up, which makes masks slower and changes nothing else."""
MAX_DEPTH = 150
MAX_COPIES = 8
"""A repeat with a larger count is taken to have none."""
_NODE_STEPS = 10
_MAX_INLINED = 64


class _GaveUp(Exception):
    pass


def split_run(repeat: Repeat, rules: Mapping[str, Node]) -> tuple[Characters, list[Node]] | None:
    """For a repeat with no upper count, the single characters among its alternatives, and the other alternatives."""
    if repeat.most is not None or repeat.least > 1:
        return None
    ranges: list[tuple[int, int]] = []
    others: list[Node] = []
    pending = [repeat.member]
    for _ in range(_MAX_INLINED):
        match pending.pop() if pending else None:
            case Characters(some) if len(some) <= _MAX_INLINED:
                ranges += some
            case Text(text) if len(text) == 1:
                ranges.append((ord(text), ord(text)))
            case Reference(name) if isinstance(rules[name], Characters | Choice | Reference):
                pending.append(rules[name])
            case Choice(members) if len(members) <= _MAX_INLINED:
                pending += members
            case None:
                return (Characters.of(ranges), others) if ranges else None
            case other:
                others.append(other)
    return None


def exact_runs(tree: Tree) -> set[Characters]:
    """The classes from `split_run` whose runs compete with nothing, anywhere in the grammar."""
    try:
        return _Automaton(tree).uncontested()
    except _GaveUp:
        return set()


class _Automaton:
    """Accepts at least the grammar's texts, by the first byte of each character. A recursive call may return to any
    of the places that make it."""

    def __init__(self, tree: Tree) -> None:
        self._rules = tree.rules
        self._steps = 0
        self._skips: list[list[int]] = []
        self._reads: dict[int, tuple[frozenset[int], Characters | None, int]] = {}
        """For a state that reads a character: its first bytes, its class if it is part of a run, and the next state."""
        self._open: dict[str, tuple[int, int]] = {}
        """The first and last state of each rule that is being added."""
        self._add(tree.start, self._state(), 0)

    def uncontested(self) -> set[Characters]:
        runs = {run for _, run, _ in self._reads.values() if run is not None}
        pending, seen = [frozenset({0})], set[frozenset[int]]()
        while pending and runs:
            targets: dict[int, set[int]] = defaultdict(set)
            readers: dict[int, set[Characters | None]] = defaultdict(set)
            for first_bytes, run, target in map(self._reads.__getitem__, self._reach(pending.pop())):
                self._spend(len(first_bytes))
                for byte in first_bytes:
                    targets[byte].add(target)
                    readers[byte].add(run)
            runs.difference_update(*(rivals for rivals in readers.values() if len(rivals) > 1))
            pending += (found := set(map(frozenset, targets.values())) - seen)
            seen |= found
        return runs

    def _reach(self, states: frozenset[int]) -> set[int]:
        """The reading states that follow without a character."""
        reached, pending = set(states), list(states)
        while pending:
            pending += (found := set(self._skips[pending.pop()]) - reached)
            reached |= found
        self._spend(2 * len(reached))
        return reached & self._reads.keys()

    def _add(self, node: Node, start: int, depth: int) -> int:
        """Add the node after `start`, and return the state after it."""
        self._spend(_NODE_STEPS if depth < MAX_DEPTH else MAX_STEPS)
        match node:
            case Text():
                for code in map(ord, node.text):
                    start = self._read(Characters(((code, code),)), start)
                return start
            case Characters():
                return self._read(node, start)
            case Series():
                for member in node.members:
                    start = self._add(member, start, depth + 1)
                return start
            case Choice():
                return self._state(*[self._add(member, start, depth + 1) for member in node.members])
            case Reference():
                return self._call(node.name, start, depth)
            case Repeat():
                return self._repeat(node, start, depth)
        raise _GaveUp  # What a pattern starts with is not known.

    def _call(self, name: str, start: int, depth: int) -> int:
        if name in self._open:
            first, last = self._open[name]
            self._skips[start].append(first)
        else:
            first, last = self._open[name] = self._state(start), self._state()
            self._skips[self._add(self._rules[name], first, depth + 1)].append(last)
            del self._open[name]
        return self._state(last)

    def _repeat(self, repeat: Repeat, start: int, depth: int) -> int:
        if repeat.most is not None and repeat.most <= MAX_COPIES:
            ends = [start]
            for _ in range(repeat.most):
                ends.append(self._add(repeat.member, ends[-1], depth + 1))
            return self._state(*ends[repeat.least :])
        loop = self._state(start)
        if run := split_run(repeat, self._rules):
            end = self._state(self._read(run[0], loop, in_run=True), self._add(Choice(tuple(run[1])), loop, depth + 1))
        else:
            end = self._add(repeat.member, loop, depth + 1)
        self._skips[end].append(loop)
        return self._state(end) if repeat.least else self._state(end, start)

    def _read(self, characters: Characters, start: int, *, in_run: bool = False) -> int:
        self._spend(_NODE_STEPS + len(characters.ranges))
        reader, end = self._state(start), self._state()
        self._reads[reader] = _first_bytes(characters), characters if in_run else None, end
        return end

    def _state(self, *before: int) -> int:
        for state in before:
            self._skips[state].append(len(self._skips))
        self._skips.append([])
        return len(self._skips) - 1

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _GaveUp


def _first_bytes(characters: Characters) -> frozenset[int]:
    """In UTF-8 they rise with the characters."""
    bounds = ([chr(code).encode(errors="surrogatepass")[0] for code in pair] for pair in characters.ranges)
    return frozenset(byte for low, high in bounds for byte in range(low, high + 1))
