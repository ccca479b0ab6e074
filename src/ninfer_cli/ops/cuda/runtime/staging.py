"""The pinned buffers through which the host exchanges data with queued work, without waiting for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import Bytes, Pointer, host_buffer
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS, Batch, Sampling
from ninfer_cli.ops.cuda.runtime.deferral import Deferral
from ninfer_cli.ops.cuda.runtime.inputs import INT, Inputs, Packer, PassShape, max_bytes, max_samples
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import Workspace

ROW_SCORE = np.dtype([("log_probability", "<f4"), ("best_id", "<i4"), ("log_total", "<f4"), ("divergence", "<f4")])
"""The result for one target; see `kernels/score/common.cuh`."""
LOGPROBS = np.dtype(
    [("own", "<f4"), ("listed", "<i4"), ("ids", "<i4", MAX_TOP_LOGPROBS), ("theirs", "<f4", MAX_TOP_LOGPROBS)]
)
"""The logprobs of one sample; see `kernels/sample/logprobs.cu`."""
PASSES_IN_FLIGHT = 4
"""The most passes whose host buffers are in use at once. A pass that is sent again with its masks counts twice."""
LIST_BYTES = 48 << 10
LISTS_IN_FLIGHT = 16


@dataclass
class _PassBuffers:
    inputs: Bytes
    results: Bytes
    logprobs: Bytes
    wait: Callable[[], None] = lambda: None


class PinnedStaging:
    """Carries passes' inputs and results, and the lists that copies and commits work through."""

    def __init__(self, workspace: Workspace) -> None:
        device, config = workspace.device, workspace.config
        self._inputs, self._list = self.buffers(workspace)
        self.samplings = [Sampling()] * config.slots
        self._device = device
        self._tokenizer_size = config.tokenizer_size
        results = max_bytes(config)
        logprobs = results + config.pass_tokens * ROW_SCORE.itemsize
        pass_bytes = logprobs + max_samples(config) * LOGPROBS.itemsize
        hosts = host_buffer(device, PASSES_IN_FLIGHT * pass_bytes).reshape(PASSES_IN_FLIGHT, -1)
        self._passes = [_PassBuffers(host[:results], host[results:logprobs], host[logprobs:]) for host in hosts]
        lists = host_buffer(device, LISTS_IN_FLIGHT * LIST_BYTES).reshape(LISTS_IN_FLIGHT, -1)
        self._lists: list[tuple[Bytes, Callable[[], None]]] = [(host, lambda: None) for host in lists]

    @staticmethod
    def buffers(workspace: Workspace) -> tuple[Pointer, Pointer]:
        inputs = workspace.scratch(Scratch.INPUTS, max_bytes(workspace.config))
        return inputs, workspace.scratch(Scratch.LIST, LIST_BYTES)

    def send(
        self, batch: Batch, shape: PassShape, target_ids: Sequence[int] = (), deferrals: Sequence[Deferral] = ()
    ) -> Inputs:
        self._passes.append(self._passes.pop(0))
        buffers = self._passes[-1]
        buffers.wait()
        packer = Packer(buffers.inputs, shape, self._tokenizer_size)
        packer.pack_deferrals(deferrals)
        size = packer.pack(batch, self.samplings, target_ids)
        self._device.upload(self._inputs, buffers.inputs[:size])
        return Inputs.at(self._inputs, shape, batch)

    def send_list(self, values: NDArray[np.integer]) -> Pointer:
        """Upload at most `LIST_BYTES` for the next kernel, which must be launched without PDL."""
        host, wait = self._lists.pop(0)
        wait()
        host[: values.nbytes] = values.reshape(-1).view(np.uint8)
        self._device.upload(self._list, host[: values.nbytes])
        self._lists.append((host, self._device.mark()))
        return self._list

    def receive(self, results: Pointer, count: int) -> Callable[[], list[int]]:
        read = self.receive_bytes(results, count * INT.size)
        return lambda: read().view(np.int32).tolist()

    def receive_bytes(self, results: Pointer, size: int) -> Callable[[], Bytes]:
        """End the pass that `send` began. The result waits for it, and gives bytes that a later pass overwrites."""
        return self._receive(self._passes[-1].results[:size], results)

    def receive_logprobs(self, logprobs: Pointer, samples: int) -> Callable[[], Bytes]:
        """Download the logprobs of the pass that `receive` has just ended."""
        return self._receive(self._passes[-1].logprobs[: samples * LOGPROBS.itemsize], logprobs)

    def _receive(self, host: Bytes, source: Pointer) -> Callable[[], Bytes]:
        if host.size:
            self._device.download(host, source)
        wait = self._passes[-1].wait = self._device.mark()

        def read() -> Bytes:
            wait()
            return host

        return read
