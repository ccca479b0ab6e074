"""The disk cache's key: a runtime reads only the pages of runtimes that would have computed the same values."""

import hashlib
import json
import os
from dataclasses import asdict

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.vision import VISION
from ninfer_cli.artifact.identity import identity
from ninfer_cli.engine.cache.disk.formats import ID_BYTES
from ninfer_cli.engine.load.memory import MemoryLayout
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu import tiers
from ninfer_cli.ops.config import Numerics

LAYOUT = 1
"""Raise it when a backend changes what the bytes of a page or of a state snapshot mean."""
ALWAYS_KEYED = {
    "gdn_state_fp16": "state_fp16",
    **{name: name for name in ("kv_dtype", "prefill_a8", "mlp_a8_decode", "prefill_a4")},
    **{name: name for name in ("embedding_bits", "lm_head_bits", "mtp_experts_q4")},
}
"""Maps fields of `Numerics` to their names in the key. Any other is keyed only when set, so old caches still hit."""


def disk_key(artifact: Artifact, options: RuntimeOptions, layout: MemoryLayout) -> str:
    """What follows the free memory or the card's measured speed is left out, as the user has changed nothing."""
    config, backend, drafter = layout.config, layout.backend, layout.spec.drafter
    facts = {
        "layout": LAYOUT,
        "artifact": identity(artifact, [*([drafter] if drafter else []), *([VISION] if options.vision else [])]),
        "processor": backend.description,
        "tier": os.environ.get(tiers.VARIABLE) or None,
        "stages": len(options.placement.gpus),
        "stage_layers": options.placement.stage_layers,
        "pieces": backend.page_pieces(),
        "image_pages": layout.snapshot_pages,
        "yarn": config.yarn,
        **_keyed(config.numerics),
        "drafter": drafter,
        "drafts": config.drafts,  # They lengthen the stored history of DeltaNet's convolution.
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:ID_BYTES].hex()


def _keyed(numerics: Numerics) -> dict[str, object]:
    values, defaults = asdict(numerics), asdict(Numerics())
    del values["rope_yarn"], values["rope_yarn_factor"]  # The key has the YaRN that they resolve to.
    return {
        ALWAYS_KEYED.get(name, name): value
        for name, value in values.items()
        if name in ALWAYS_KEYED or value != defaults[name]
    }
