"""Runs an artifact's tower and text model through transformers in fp32. Importing this needs torch."""

import numpy as np
import torch

from tests.support.transformers_oracle import Oracle, transformers

BINDINGS = {
    "patch_embed.proj": "patch_embedding",
    "pos_embed": "position_embedding",
    "attn.proj": "attention/output",
    "mlp.linear_fc1": "mlp/fc1",
    "mlp.linear_fc2": "mlp/fc2",
    "merger.linear_fc1": "merger/fc1",
    "merger.linear_fc2": "merger/fc2",
}
IMAGE, VIDEO = 1, 2


class VisionOracle(Oracle):
    def __init__(self, artifact, device="cpu"):
        super().__init__(artifact, device)
        settings = {key: value for key, value in artifact.config("vision").items() if key != "model_type"}
        config = transformers.Qwen3_5Config(
            text_config=self._model.config.to_dict(),
            vision_config={**settings, "out_hidden_size": self._model.config.hidden_size},
            attn_implementation="eager",
        )
        with torch.device(device):
            self.model = transformers.Qwen3_5ForConditionalGeneration(config).float().eval().requires_grad_(False)
        self.model.model.language_model, self.model.lm_head = self._model.model, self._model.lm_head
        for name, tensor in self.model.model.visual.named_parameters():
            values = [
                self._artifact.parameter(f"vision/{each}", shape).decode() for each, shape in _parts(name, tensor)
            ]
            tensor.copy_(torch.from_numpy(np.concatenate(values)).view_as(tensor))

    def watch(self, token_ids, images, video=False):
        """The logits. With `video` the images are one video's pairs of frames."""
        ids, kinds = self._begin(token_ids), torch.zeros(1, len(token_ids), dtype=torch.int64, device=self._device)
        for each in images:
            kinds[0, each.start : each.end] = VIDEO if video else IMAGE
        placeholder = token_ids[images[0].start]
        self.model.config.image_token_id, self.model.config.video_token_id = (-1, placeholder)[:: 1 if video else -1]
        names = ("pixel_values_videos", "video_grid_thw") if video else ("pixel_values", "image_grid_thw")
        media = dict(zip(names, self._inputs(images, video), strict=True))
        with torch.inference_mode():
            return self.model(ids, mm_token_type_ids=kinds, use_cache=False, **media).logits[0].cpu().numpy()

    def features(self, images, video=False):
        with torch.inference_mode():
            return self.model.model.visual(*self._inputs(images, video)).pooler_output.cpu().numpy()

    def _inputs(self, images, video):
        grids = [[1, 2 * each.image.rows, 2 * each.image.columns] for each in images]
        grids = torch.tensor([[len(grids), *grids[0][1:]]] if video else grids, device=self._device)
        return torch.cat([self._pixels(each.image) for each in images]), grids

    def _pixels(self, image):
        mean, deviation = (torch.tensor(each)[:, None] for each in (image.mean, image.deviation))
        normalised = (torch.from_numpy(image.patches.copy()) / 255 - mean) / deviation
        return normalised.flatten(0, 2).flatten(1).to(self._device)


def _parts(name, tensor):
    """The bindings that one of transformers' parameters is made of, with their shapes."""
    module, _, kind = name.rpartition(".")
    prefix, shape = "", tensor.flatten(1).shape if tensor.ndim > 1 else tensor.shape
    if module.startswith("blocks."):
        _, index, module = module.split(".", 2)
        prefix = f"layers/{index}/"
    if "norm" in module:
        return [(f"{prefix}{module.replace('.', '/')}_{kind}", shape)]
    suffix = "_bias" if kind == "bias" else ""
    if module == "attn.qkv":
        return [
            (f"{prefix}attention/{role}{suffix}", (shape[0] // 3, *shape[1:])) for role in ("query", "key", "value")
        ]
    return [(prefix + BINDINGS[module] + suffix, shape)]
