"""Drafts from the `dflash` package, which is the code of DFlash's authors, in fp32 on an artifact's weights."""

import numpy as np
import torch
import transformers
from dflash import model as authors

from tests.support.transformers_oracle import LAYER_BINDINGS, Oracle

RENAMED = {
    "fc.weight": "feature_projection",
    "hidden_norm.weight": "context_norm",
    **LAYER_BINDINGS,
    ".weight": "",
    ".": "/",
}
"""Replacements that, made in order, turn a parameter's name into its binding's."""


def binding(name):
    if name == "norm.weight":
        return "final_norm"
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


@torch.no_grad()
def authors_drafts(artifact, kind, settings, tokens, count, watched):
    """The masks' logits after `tokens`, the scores that greedy drafts maximise, and each `watched` module's peak."""
    target = Oracle(artifact)._model
    model = getattr(authors, settings["architectures"][0])(transformers.Qwen3Config(**settings)).eval()
    for name, tensor in model.named_parameters():
        tensor.copy_(torch.from_numpy(artifact.parameter(f"{kind}/{binding(name)}", tuple(tensor.shape)).decode()))

    # In the `hidden_states` of transformers the last layer's output has been through the final norm.
    streams, peaks = [None], {}
    for layer in target.model.layers:
        layer.register_forward_hook(lambda layer, inputs, output: streams.append(output))
    for name in watched:
        model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, name=name: peaks.update({name: output.abs().max().item()})
        )
    target(torch.tensor([tokens[:-1]]), use_cache=False)

    block = torch.tensor([[tokens[-1], *[model.mask_token_id] * count]])
    hidden = model(
        position_ids=torch.arange(len(tokens) + count)[None],
        noise_embedding=target.get_input_embeddings()(block),
        target_hidden=authors.extract_context_feature(streams, model.target_layer_ids),
    )[:, 1:]
    logits = model.compute_logits(hidden, target.lm_head)
    scores = logits
    if kind == "dflash2":
        selector = model.candidate_selector
        drafts, candidates, _ = model.propose(hidden, block[:, 0], target.lm_head, 0)
        gates = selector.predecessor_codebook(torch.cat([block[:, :1], drafts[:, :-1]], 1))
        scores = logits + gates * selector.hidden_projection(hidden) @ selector.successor_codebook.weight.T
        scores = torch.full_like(scores, -torch.inf).scatter(-1, candidates, scores.gather(-1, candidates))
        assert torch.equal(scores.argmax(-1), drafts)
    return logits[0].numpy(), scores[0].numpy(), np.array([peaks[name] for name in watched])
