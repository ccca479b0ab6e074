"""Decides when a pass is replayed as a CUDA graph."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from ninfer_cli.ops.cuda.runtime.workspace import Workspace

EAGER_RUNS = 2
"""A shape is captured once it has run this often."""
REMEMBERED_SHAPES = 128

Result = TypeVar("Result")


@dataclass
class _History:
    runs: int = 0
    capturable: bool = True
    replay: Callable[[], None] | None = None
    result: Any = None


class Graphs:
    """Shapes that keep changing run eagerly. A shape that was evicted is captured again if it comes back."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._shapes: OrderedDict[Hashable, _History] = OrderedDict()

    def run(self, shape: Hashable, launches: Callable[[], Result]) -> Result:
        """`launches` must do and return the same whenever `shape` is the same."""
        history = self._shapes.setdefault(shape, _History())
        self._shapes.move_to_end(shape)
        if len(self._shapes) > REMEMBERED_SHAPES:
            self._shapes.popitem(last=False)

        if history.replay is None and history.capturable and history.runs >= EAGER_RUNS:
            history.replay = self._workspace.device.capture(launches)
        if history.replay is not None:
            history.replay()
        else:
            gemms = self._workspace.gemms
            history.result = launches()
            history.runs += 1
            history.capturable = self._workspace.gemms == gemms
        result: Result = history.result
        return result

    def clear(self) -> None:
        self._shapes.clear()
