"""Launches an MoE whose routed experts and shared one are two branches, each between norms of its own."""

from ninfer_cli.gpu.device import NULL, Kernel
from ninfer_cli.ops.cuda.gemm.epilogues import Finisher, Norm, Part, norm_arguments
from ninfer_cli.ops.cuda.gemm.launch import THREADS, GemmLauncher, Hidden
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BRANCH
from ninfer_cli.ops.cuda.moe.launch import MoeLayer, SharedWeights
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, WARP, Workspace
from ninfer_cli.ops.protocol import Moe


class BranchedMoe:
    def __init__(
        self, workspace: Workspace, gemms: GemmLauncher, moe: Moe, routed: MoeLayer, shared: SharedWeights
    ) -> None:
        """`routed` has no shared expert."""
        assert moe.norms is not None
        self._workspace, self._gemms, self._routed, self._shared = workspace, gemms, routed, shared
        self._activation = moe.activation
        self._norms = [Norm.of(workspace, norm) for norm in moe.norms]
        self._finisher = Finisher(workspace, moe.epilogue)

    def add(self, hidden: Hidden, norm: Norm) -> Hidden:
        workspace, tokens, width = self._workspace, hidden.normed.tokens, hidden.normed.width
        router_norm, experts_norm, routed_norm, shared_norm = self._norms
        size, plan = tokens * width * FP32_BYTES, self._routed.pick(tokens)
        shared, routed = (workspace.scratch(Scratch.MOE_BRANCHES, size, index) for index in range(2))
        inner = self._gemms.swiglu(hidden, self._shared.up, self._activation)
        self._gemms.multiply(inner, self._shared.down, STORE_BRANCH, shared)

        router_rows = workspace.rows(Scratch.ROUTER_INPUTS, tokens, width)
        workspace.launch(
            Kernel.of("moe/branch_inputs", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=width),
            (tokens, 1, 1),
            *(hidden.residual, *norm_arguments(router_norm), *norm_arguments(experts_norm)),
            *(router_rows.pointer, hidden.normed.pointer, routed),
        )
        inputs = Hidden(hidden.residual, experts_norm, hidden.normed)
        self._routed.add_to(routed, inputs, Hidden(NULL, router_norm, router_rows), norm, plan)
        self._finisher.add(hidden.residual, norm, hidden.normed, Part(shared, shared_norm), Part(routed, routed_norm))
        return Hidden(hidden.residual, norm, hidden.normed)
