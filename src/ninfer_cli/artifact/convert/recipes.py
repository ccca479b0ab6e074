"""Recipes: which format each weight gets, and which weights share a stored tensor."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ninfer_cli.artifact.families import schema_of, text_weights
from ninfer_cli.artifact.families.drafters import DRAFTER_FOLLOWERS, PROPOSAL_HEAD, drafter_weights, proposal_weights
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.families.vision import TOWER_FOLLOWERS, VISION, VisionComponent, vision_weights
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD, MXFP4_EXPERTS, Kind, WeightSpec
from ninfer_cli.artifact.ninfer.directory import (
    RAW_BYTES,
    Binding,
    Component,
    Directory,
    TensorRecord,
    Use,
    ValueRange,
    resource_id,
)
from ninfer_cli.artifact.quant.formats import BF16, FP32, INT32, MXFP4, Q4, Q5, Q6, Q8, Format


@dataclass(frozen=True)
class Recipe:
    """The formats of a model's matrices."""

    name: str
    coarse: Format
    """The format of the projections in a family's `coarse`."""
    fine: Format
    """The format of the text model's other projections."""
    vocabulary: Format
    """The format of the embedding and the output head."""
    drafter: Format = Q8
    exceptions: tuple[tuple[str, Format], ...] = ()
    """Patterns for binding names, with formats. A stored tensor takes the first that its first member matches."""
    for_experts: "Recipe | None" = None
    """The recipe that replaces this one for an MoE model."""
    tower: Format | None = None
    """The format of a vision tower's projections. None gives `OFFICIAL_TOWER`."""
    followers: Mapping[str, str] | None = None
    """Which of the text model's weights share a stored tensor. None leaves that to the family."""
    policies: tuple[tuple[Format, str], ...] = ()
    """The activation policy of the matrices in a format. Others are `A16Only`."""


_OFFICIAL_EXPERTS = (
    (r"text/layers/\d+/moe/experts/\d+/gate", Q4),
    (r"text/layers/(34|38|39)/moe/experts/\d+/down", Q6),
    (r"text/layers/\d+/moe/experts/\d+/down", Q5),
    (HEAD, Q6),
)
OFFICIAL_TOWER = (
    (r"vision/patch_embedding", Q6),
    (r"vision/layers/\d+/(attention/query|mlp/fc1)", Q4),
    (r"vision/layers/.*", Q5),
    (r"vision/merger/.*", Q8),
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("bf16", BF16, BF16, BF16, BF16, tower=BF16),
        Recipe("q8", Q8, Q8, Q8, tower=Q8),
        Recipe("q4", Q4, Q4, Q4),
        Recipe("groupwise-int", Q4, Q5, Q8, for_experts=Recipe("groupwise-int", Q8, Q8, Q8, Q8, _OFFICIAL_EXPERTS)),
    )
}

EXPERTS = "/moe/experts/"
"""A layer's experts make two stored tensors: every gate and up, and every down."""


@dataclass(frozen=True)
class FusedTensor:
    """A stored tensor: the rows of its members, in order."""

    format: Format
    members: tuple[WeightSpec, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(member.shape[0] for member in self.members), *self.members[0].shape[1:]


def plan(
    name: str,
    config: Mapping[str, Any],
    recipe: Recipe,
    roles: Iterable[str],
    drafters: Mapping[str, Mapping[str, Any]] | None = None,
    proposal_rows: int = 0,
    tower: VisionComponent | None = None,
    **provenance: str,
) -> tuple[Directory, dict[str, FusedTensor]]:
    """Plan the directory of a model with resources in `roles`, and say what each stored tensor holds, by id.

    `drafters` has the config of each drafter.
    """
    drafters = drafters or {}
    model, schema = text_weights(config), schema_of(config)
    if any(weight.kind is Kind.ROUTER for weight in model):
        recipe = recipe.for_experts or recipe
    if config.get(MXFP4_EXPERTS):
        recipe = replace(recipe, exceptions=((f".*{EXPERTS}.*", MXFP4), *recipe.exceptions))
    if config.get("tie_word_embeddings", False):
        model = [replace(weight, same_as=EMBEDDING) if weight.name == HEAD else weight for weight in model]
    for kind, own in drafters.items():
        model += drafter_weights(kind, own, config)
    if proposal_rows:
        model += proposal_weights(proposal_rows, config)
    if tower:
        model += vision_weights(tower.config, config)
    followers = {"text": recipe.followers or schema.followers(config), VISION: TOWER_FOLLOWERS}
    planned = {
        f"weight/{index:06}": FusedTensor(_format(members[0], recipe, schema), tuple(members))
        for index, members in enumerate(_groups([weight for weight in model if not weight.same_as], followers))
    }
    bindings = {name: binding for id, fused in planned.items() for name, binding in _bindings(id, fused).items()}
    bindings |= {weight.name: bindings[weight.same_as] for weight in model if weight.same_as}
    uses = [(weight.name, weight.input) for weight in model if weight.input]
    uses += [(head, f"{kind}/final_hidden") for head in (HEAD, PROPOSAL_HEAD) if head in bindings for kind in drafters]
    allowed = dict(recipe.policies)
    policies = {each.name: allowed[f.format] for f in planned.values() if f.format in allowed for each in f.members}
    policies |= {weight.name: policies[weight.same_as] for weight in model if weight.same_as in policies}
    resources = {role: resource_id(role) for role in roles}
    proposal = {"domain": "indexed", "rows": proposal_rows} if proposal_rows else None
    components = {"text": Component(config, resources, proposal=proposal)}
    components |= {kind: Component(own, target="text") for kind, own in drafters.items()}
    if tower:
        ids = {role: resource_id(role, VISION) for role in tower.resources}
        components[VISION] = Component(tower.config, ids, target="text")
    directory = Directory(
        components=components,
        tensors={id: _record(fused) for id, fused in planned.items()},
        encodings={id: RAW_BYTES for component in components.values() for id in component.resources.values()},
        bindings=bindings,
        uses=tuple(Use(parameter, input, policies.get(parameter, "A16Only")) for parameter, input in uses),
        metadata={"name": name},
        provenance={"converter": "ninfer-cli", "recipe": recipe.name, **provenance},
    )
    return directory, planned


def _groups(stored: list[WeightSpec], followers: Mapping[str, Mapping[str, str]]) -> list[list[WeightSpec]]:
    groups: dict[str, list[WeightSpec]] = {}
    for weight in stored:
        layer, is_expert, role = weight.name.partition(EXPERTS)
        if is_expert:
            groups.setdefault(f"{layer}{EXPERTS}{'down' if role.endswith('down') else 'gate'}", []).append(weight)
            continue
        pairs = followers.get(weight.component, DRAFTER_FOLLOWERS).items()
        leaders = (weight.name.removesuffix(a) + b for a, b in pairs if weight.name.endswith(a))
        leader = next((name for name in leaders if name in groups), weight.name)
        groups.setdefault(leader, []).append(weight)
    return list(groups.values())


def _format(weight: WeightSpec, recipe: Recipe, schema: FamilySchema) -> Format:
    for pattern, format in recipe.exceptions:
        if re.fullmatch(pattern, weight.name):
            return format
    match weight.kind:
        case Kind.VOCABULARY:
            return recipe.vocabulary
        case Kind.PROJECTION if weight.component == VISION:
            return recipe.tower or next(own for pattern, own in OFFICIAL_TOWER if re.fullmatch(pattern, weight.name))
        case Kind.PROJECTION if weight.component != "text":
            return recipe.drafter
        case Kind.PROJECTION:
            return recipe.coarse if weight.name.endswith(schema.coarse) else recipe.fine
        case Kind.A_LOG | Kind.DT_BIAS:
            return FP32
        case Kind.PROPOSAL:
            return Q4
        case Kind.TOKEN_IDS:
            return INT32
        case _:
            return schema.small_format if weight.component == "text" else BF16


def _record(fused: FusedTensor) -> TensorRecord:
    return TensorRecord(fused.shape, fused.format.name, fused.format.layout, fused.format.size(fused.shape))


def _bindings(id: str, fused: FusedTensor) -> dict[str, Binding]:
    if len(fused.members) == 1:
        return {fused.members[0].name: id}
    bindings: dict[str, Binding] = {}
    end = 0
    for member in fused.members:
        begin, end = end, end + prod(member.shape)
        bindings[member.name] = (ValueRange(id, begin, end),)
    return bindings
