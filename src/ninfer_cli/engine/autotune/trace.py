"""Traces the launches of a pass, and which tunable operation each belongs to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from ninfer_cli.gpu.device import Argument, Device, Gemm, Grid, Kernel
from ninfer_cli.ops.cuda.runtime.dispatch import Operation
from ninfer_cli.ops.protocol import Ops

Owner: TypeAlias = tuple[Operation[Any], int]
"""An operation and its bucket."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: Grid
    arguments: Sequence[Argument]
    pdl: bool


@dataclass
class LaunchTrace:
    steps: list[tuple[Owner | None, Launch | Gemm]] = field(default_factory=list)
    results: list[tuple[Owner, int, object]] = field(default_factory=list)
    """For each call of `Ops` that dispatched: its owner, the number of steps at its end, and its result."""

    @property
    def capturable(self) -> bool:
        return not any(isinstance(step, Gemm) for _, step in self.steps)

    @property
    def kernels(self) -> set[Kernel]:
        return {step.kernel for _, step in self.steps if isinstance(step, Launch)}

    def without(self, owner: Owner) -> "LaunchTrace":
        return LaunchTrace([(other, step) for other, step in self.steps if other != owner])

    def play(self, device: Device) -> None:
        for _, step in self.steps:
            if isinstance(step, Gemm):
                device.gemm(step)
            else:
                device.launch(step.kernel, step.grid, step.arguments, step.pdl)


class Recorder:
    """A proxy between a model and its backend, and between the backend and its device.

    A call of `Ops` dispatches its own config first, and what it launches from then on belongs to that operation.
    """

    def __init__(self, device: Device) -> None:
        self._trace: LaunchTrace | None = None
        self._owner: Owner | None = None
        self.device = cast(Device, _Proxy(device, self._device_attribute))
        """The device to give to the backend."""

    def ops(self, backend: Ops) -> Ops:
        """Wrap the backend, for the model to use."""
        return cast(Ops, _Proxy(backend, self._ops_attribute))

    def note_pick(self, operation: Operation[Any], bucket: int) -> None:
        self._owner = self._owner or (operation, bucket)

    @contextmanager
    def recording(self) -> Iterator[LaunchTrace]:
        """Record launches instead of running them. Memory copies still happen."""
        self._trace = trace = LaunchTrace()
        try:
            yield trace
        finally:
            self._trace = None

    def _device_attribute(self, name: str, attribute: Any) -> Any:
        return attribute if self._trace is None else {"launch": self._launch, "gemm": self._add}.get(name, attribute)

    def _launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> None:
        self._add(Launch(kernel, grid, arguments, pdl))

    def _add(self, step: Launch | Gemm) -> None:
        assert self._trace is not None
        self._trace.steps.append((self._owner, step))

    def _ops_attribute(self, name: str, attribute: Any) -> Any:
        if (trace := self._trace) is None or not callable(attribute):
            return attribute

        def call(*arguments: Any, **keywords: Any) -> Any:
            self._owner = None
            result = attribute(*arguments, **keywords)
            owner, self._owner = self._owner, None
            if owner is not None:
                trace.results.append((owner, len(trace.steps), result))
            return result

        return call


class _Proxy:
    """Forwards attribute reads to `inner`, through `change`."""

    def __init__(self, inner: object, change: Callable[[str, Any], Any]) -> None:
        self._inner = inner
        self._change = change

    def __getattr__(self, name: str) -> Any:
        return self._change(name, getattr(self._inner, name))
