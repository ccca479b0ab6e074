"""Launches latent attention. In short spans, queries become latents, so that all heads read the one cached plane."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Kernel
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.cuda.attention.expanded import ExpandedAttention
from ninfer_cli.ops.cuda.attention.wide import WideFlashAttention
from ninfer_cli.ops.cuda.gemm.batched import BatchedGemm
from ninfer_cli.ops.cuda.gemm.epilogues import Norm, norm_arguments
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, WARP, Rows, Workspace
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.protocol import Attention
from ninfer_cli.ops.stale_bytes import Region

PREPARE_WARPS = 3


class LatentLayer:
    def __init__(
        self,
        workspace: Workspace,
        dispatcher: Dispatcher,
        gemms: GemmLauncher,
        spec: Attention,
        declare: Callable[[Parameter], Matrix],
    ) -> None:
        latent, size = spec.latent, spec.head_size - spec.rotated
        assert latent is not None
        self._flash = WideFlashAttention(workspace, dispatcher, spec)
        if any(norm is not None for norm in (spec.query_norm, spec.key_norm, spec.value_norm)):
            raise NinferError("latent attention with a norm of each head needs --backend cpu")
        self._workspace, self._gemms, self._amplitude = workspace, gemms, float(spec.amplitude)
        key_up, value_up = declare(latent.key_up), declare(latent.value_up)
        self._key_up = BatchedGemm(workspace, key_up, spec.heads, latent.key_up.name)
        self._value_up = BatchedGemm(workspace, value_up, spec.heads, latent.value_up.name)
        self._expanded = ExpandedAttention(workspace, dispatcher, spec, (key_up, value_up))
        self._query_up = latent.query_up and declare(latent.query_up)
        self._norms = [norm and Norm.of(workspace, norm) for norm in (latent.norm, latent.query_norm)]
        self._rotation = [workspace.constant(spec.frequencies), workspace.constant(spec.axes)]
        rank = latent.query_up.shape[1] if latent.query_up else 0
        self._prepare = Kernel.of(
            "attention/prepare_latent", PREPARE_WARPS * WARP, HEAD_SIZE=size, ROTATED=spec.rotated, RANK=rank
        )
        self.cache = workspace.pages(Region(PAGE_TOKENS * spec.head_size * BF16_BYTES, PAGE_TOKENS, PAGE_TOKENS))

    def attend(self, inputs: Inputs, query: Rows, key: Rows, value: Rows, gate: Rows | None) -> Rows:
        if gate is not None:
            raise NinferError("latent attention with a gate needs --backend cpu")
        workspace, tokens = self._workspace, inputs.shape.tokens
        rotation = (*(table.pointer for table in self._rotation), self._amplitude)
        normed = self._query_up and workspace.rows(Scratch.LATENT_QUERIES, tokens, query.width)
        workspace.launch(
            self._prepare,
            (tokens, 1, 1),
            *(inputs.tokens, query.pointer, key.pointer, key.stride, *rotation),
            *(argument for norm in self._norms for argument in norm_arguments(norm)),
            *(normed.pointer if normed else NULL, self.cache.pointer),
        )
        if self._query_up and normed:
            output = workspace.rows(Scratch.LATENT_HEADS, tokens, self._query_up.shape.rows)
            self._gemms.multiply(normed, self._query_up, STORE_BF16, output.pointer)
            query = Rows(output.pointer, tokens, self._query_up.outputs[0][1], output.stride)
        output = workspace.rows(Scratch.LATENT_HEADS, tokens, self._value_up.width)
        expands = self._expanded.suits(inputs.shape)
        if not expands or workspace.in_dry_run:  # A pass may have as many tokens in short spans.
            self._absorb(inputs, query, rotation, output)
        elif riders := inputs.shape.riders:
            part = inputs.parts[0]
            self._absorb(replace(part, shape=replace(part.shape, tokens=riders)), query, rotation, output)
        if expands:
            self._expanded.attend(inputs, self.cache.pointer, query, rotation, output)
        return output

    def _absorb(self, inputs: Inputs, query: Rows, rotation: Sequence[Argument], output: Rows) -> None:
        """MLA with `key_up` absorbed into the first `inputs.shape.tokens` queries. `output` may alias `query`."""
        tokens = inputs.shape.tokens
        latents = self._workspace.rows(Scratch.LATENT_QUERIES, tokens, self._key_up.width)
        self._key_up.multiply(Rows(query.pointer, tokens, query.width, query.stride), latents)
        unrotated = (query.pointer, query.stride, inputs.tokens, *rotation)
        self._value_up.multiply(self._flash.attend(inputs, self.cache.pointer, latents, None, unrotated), output)
