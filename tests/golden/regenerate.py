"""Rewrites golden logits. With torch and transformers installed: `python -m tests.golden.regenerate [NAME...]`.

`drafters` also needs `pip install --no-deps dflash==0.1.0`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.golden import families, far_families
from tests.golden.drafters import ANCHOR, CASES, COUNT, DRAFTERS, PEAKS
from tests.golden.models import CONFIGS, FOLDER, MOE, MROPE_POSITIONS, TOKEN_IDS, seeded_artifact
from tests.golden.scenes import SCENES, VISION
from tests.support.transformers_oracle import Oracle
from tests.support.transformers_vision import VisionOracle

CLEAR_MARGIN = 0.04


def regenerate_vision():
    oracle, arrays = VisionOracle(seeded_artifact("qwen35", vision=True)), {}
    for name, scene in SCENES.items():
        arrays[f"{name}_features"] = oracle.features(scene.images, scene.video)
        arrays[f"{name}_logits"] = oracle.watch(*scene)
    np.savez(FOLDER / f"{VISION}.npz", **arrays)


def regenerate_drafters():
    from tests.support.dflash_oracle import authors_drafts

    arrays = {}
    for name, case in CASES.items():
        results = authors_drafts(
            case.artifact(), case.kind, case.checkpoint_config, TOKEN_IDS[: ANCHOR + 1], COUNT, PEAKS
        )
        arrays |= zip([f"{name}_logits", f"{name}_scores", f"{name}_peaks"], results, strict=True)
    np.savez(FOLDER / f"{DRAFTERS}.npz", **arrays)


def regenerate_families():
    arrays, margins = {}, []

    def note_margins(router, inputs):
        best = (inputs[0].flatten(0, -2) @ router.weight.T).topk(router.top_k + 1).values
        margins.append(float((best[:, -2] - best[:, -1]).min()))

    for type in families.CHECKPOINTS:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            families.write_family(Path(folder), type)
            model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
            assert not any(report.values()), report
            for name, module in model.named_modules():
                if name.endswith("mlp.gate"):
                    module.register_forward_pre_hook(note_margins)
            arrays[type] = model(torch.tensor([families.TOKEN_IDS])).logits[0, -families.KEPT_ROWS :].numpy()
    assert min(margins) >= CLEAR_MARGIN, "choose other ROUTER_SEEDS"
    np.savez(FOLDER / f"{families.FAMILIES}.npz", **arrays)


def _without_mxfp4(name):
    """Decode a state dict's experts with transformers' own function, as its loader needs accelerate for that."""
    tensors = far_families.state_dict(name)
    for stack in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        packed = (torch.from_numpy(tensors.pop(stack + ending)) for ending in ("_blocks", "_scales"))
        tensors[stack] = convert_moe_packed_tensors(*packed, dtype=torch.float32).numpy()
    return tensors


def regenerate_far_families():
    arrays = {}
    for name in far_families.CHECKPOINTS:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            far_families.write_family(Path(folder), name, _without_mxfp4(name), quantization_config=None)
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
            assert not any(report.values()), report
            arrays[name] = model(torch.tensor([families.TOKEN_IDS])).logits[0, -families.KEPT_ROWS :].numpy()
    np.savez(FOLDER / f"{far_families.FAR_FAMILIES}.npz", **arrays)


def main(names):
    for name in names:
        if name == far_families.FAR_FAMILIES:
            regenerate_far_families()
            continue
        if name == families.FAMILIES:
            regenerate_families()
            continue
        if name == VISION:
            regenerate_vision()
            continue
        if name == DRAFTERS:
            regenerate_drafters()
            continue
        oracle = Oracle(seeded_artifact(name, drafters=["mtp"] if name == MOE else []))
        arrays = {"logits": oracle.logits(TOKEN_IDS)}
        if name == "qwen35":
            arrays["mrope_logits"] = oracle.logits(TOKEN_IDS[: MROPE_POSITIONS.shape[1]], positions=MROPE_POSITIONS)
        if name == MOE:
            assert oracle.margins().min() >= CLEAR_MARGIN, "choose other ROUTER_SEEDS"
            arrays["mtp_logits"] = oracle.mtp_logits(TOKEN_IDS)
            assert oracle.margins().min() >= CLEAR_MARGIN, "choose other ROUTER_SEEDS"
        np.savez(FOLDER / f"{name}.npz", **arrays)
        print(f"{name}: logits with a standard deviation of {arrays['logits'].std():.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or [*CONFIGS, MOE, VISION, DRAFTERS, families.FAMILIES, far_families.FAR_FAMILIES])
