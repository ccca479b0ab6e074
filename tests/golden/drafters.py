"""DFlash drafters for the seeded Llama model, and what the `dflash` package, their authors' code, drafts with them."""

from dataclasses import dataclass, field

from ninfer_cli.artifact.hf.dflash import dflash_config
from ninfer_cli.artifact.ninfer.directory import Component
from ninfer_cli.artifact.quant.formats import Q8
from tests.golden.models import CONFIGS, DRAFTER_CONFIGS, TOKEN_IDS, seeded_artifact

DRAFTERS = "drafters"
"""The golden file. For each case it has `NAME_logits`, `NAME_scores` and `NAME_peaks`."""
ANCHOR = 70
"""The index in `TOKEN_IDS` of the token that the drafts follow. The window is shorter."""
COUNT = 7
PEAKS = "fc", "layers.0.self_attn.o_proj", "layers.0.mlp.up_proj", "layers.0.mlp.down_proj", "layers.0", "layers.1"
"""The modules of the authors' model whose largest output is recorded."""
TEXT = CONFIGS["llama"]
MIXED = ["sliding_attention", "full_attention"]


@dataclass(frozen=True)
class Case:
    kind: str
    changes: dict = field(default_factory=dict)
    gains: dict = field(default_factory=dict)
    """What multiplies the outputs of the matrices whose names end so."""

    @property
    def checkpoint_config(self):
        sizes = {key: TEXT[key] for key in ("hidden_size", "vocab_size")} | {"num_target_layers": 2}
        return DRAFTER_CONFIGS[self.kind] | sizes | {"use_sliding_window": True} | self.changes

    def artifact(self):
        """The model with the drafter, whose config is what `ninfer convert` makes of `checkpoint_config`."""
        artifact = seeded_artifact("llama", drafters=[self.kind])
        bindings, store = artifact.directory.bindings, artifact.store
        store.begin(self.kind)
        for name in [name for name in bindings if name.startswith(f"{self.kind}/")]:
            if "/attention/context_" in name:  # A checkpoint has one matrix for the context and the block.
                bindings[name] = name.replace("context_", "")
            for ending, gain in self.gains.items():
                if name.endswith(ending):
                    store.matrix(name.removeprefix(f"{self.kind}/"), Q8, *store.records[name].shape, gain)
        _, config = dflash_config(self.checkpoint_config, TEXT)
        artifact.directory.components[self.kind] = Component(config, target="text")
        return artifact


BEYOND_FP16 = {"feature_projection": 1e5, "attention/output": 2e5, "mlp/up": 1e5}
"""Qwen3.8-27B's DFlash2 passes 65,504 in its branches' outputs and its residual stream, which reaches about 1.5e5."""
CASES = {
    "dflash": Case("dflash"),
    "dflash_causal": Case("dflash", {"is_causal": True}),
    "dflash_not_causal": Case("dflash", {"is_causal": False}),
    "dflash_implied_types": Case("dflash", {"layer_types": None, "max_window_layers": 1}),
    "dflash2": Case("dflash2"),
    "dflash2_mixed": Case("dflash2", {"layer_types": MIXED}),
    "dflash2_not_causal": Case("dflash2", {"is_causal": False}),
    "dflash_beyond_fp16": Case("dflash", gains=BEYOND_FP16),
    "dflash2_beyond_fp16": Case("dflash2", {"is_causal": False}, BEYOND_FP16),
}


def drafted(rig):
    """The logits of the masks that follow the anchor, and the drafts."""
    rig.backend.submit([rig.forced(TOKEN_IDS, 0, ANCHOR)])()
    [logits] = rig.draft(COUNT)
    return logits[1:], rig.backend.read_drafts(0)[:COUNT]
