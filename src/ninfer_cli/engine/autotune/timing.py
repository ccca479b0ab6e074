"""A/B timing of variants of one pass."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import ceil
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.progress import silent
from ninfer_cli.engine.autotune.trace import LaunchTrace
from ninfer_cli.gpu.device import Device

Clock: TypeAlias = Callable[[], float]
Seconds: TypeAlias = NDArray[np.float64]

SAMPLE_SECONDS = 2e-3
"""Passes are repeated for this long, so that the host's few microseconds of jitter do not count."""
MAX_PASSES = 50


class ABTimer:
    """Times traces against the first, the baseline. They share inputs, so the device must run no other pass meanwhile.

    A trace runs as a CUDA graph if `graphs` is set and neither it nor the baseline calls cuBLAS, as in the engine.
    """

    def __init__(self, device: Device, clock: Clock, traces: Mapping[str, LaunchTrace], graphs: bool = True) -> None:
        self._device = device
        self._clock = clock
        self._baseline = next(iter(traces))
        self._runners: dict[str, Callable[[], None]] = {}
        device.load({kernel for trace in traces.values() for kernel in trace.kernels}, silent)
        graphs = graphs and traces[self._baseline].capturable
        for name, trace in traces.items():
            play = partial(trace.play, device)
            self._runners[name] = device.capture(play) if graphs and trace.capturable else play
            self._runners[name]()  # a first run uploads the graph, or loads cuBLAS
        one_pass = max(self._sample(self._baseline, 1), SAMPLE_SECONDS / MAX_PASSES)
        self._passes = ceil(SAMPLE_SECONDS / one_pass)
        self._rounds = 0

    def run(self, names: Iterable[str], rounds: int) -> tuple[Seconds, dict[str, Seconds]]:
        """Return each round's baseline seconds, and the seconds that each named trace saves.

        Every other round runs backwards, so that a drifting GPU clock favours none.
        """
        order = [self._baseline, *names]
        times = {name: np.empty(rounds) for name in order}
        for index in range(rounds):
            self._rounds += 1
            for name in order if self._rounds % 2 else reversed(order):
                times[name][index] = self._sample(name, self._passes)
        baseline = times.pop(self._baseline)
        return baseline, {name: baseline - seconds for name, seconds in times.items()}

    def _sample(self, name: str, passes: int) -> float:
        runner = self._runners[name]
        self._device.mark()()
        start = self._clock()
        for _ in range(passes):
            runner()
        self._device.mark()()
        return (self._clock() - start) / passes
