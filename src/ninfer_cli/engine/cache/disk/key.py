"""Names what a runtime's pages mean, so that only one which would have computed the same reads them."""

import hashlib
import json
import os

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.identity import identity
from ninfer_cli.engine.cache.disk.formats import ID_BYTES
from ninfer_cli.engine.load.memory import MemoryLayout
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu import tiers

LAYOUT = 1
"""Raise it when a backend changes what the bytes of a page or of a state snapshot mean."""


def disk_key(
    artifact: Artifact, options: RuntimeOptions, layout: MemoryLayout, drafter: str | None, host_page: int
) -> str:
    """The backend must be started. Sizes that follow the free memory are left out."""
    config, backend = layout.config, layout.backend
    facts = {
        "layout": LAYOUT,
        "artifact": identity(artifact),
        "processor": backend.description,
        "tier": os.environ.get(tiers.VARIABLE) or None,
        "stages": max(len(options.placement.devices), 1),
        "stage_layers": options.placement.stage_layers,
        "pieces": [piece.nbytes for piece in backend.host_page(host_page)],
        "image_pages": layout.snapshot_pages,
        "kv_dtype": config.numerics.kv_dtype,
        "yarn": config.yarn,
        "state_fp16": config.numerics.gdn_state_fp16,
        "prefill_a8": config.numerics.prefill_a8,
        "mlp_a8_decode": config.numerics.mlp_a8_decode,
        "prefill_a4": config.numerics.prefill_a4,
        "embedding_bits": options.numerics.embedding_bits,
        "lm_head_bits": options.numerics.lm_head_bits,
        "mtp_experts_q4": options.numerics.mtp_experts_q4,
        "drafter": drafter,
        "drafts": config.drafts,  # The convolution's history has room for them.
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:ID_BYTES].hex()
