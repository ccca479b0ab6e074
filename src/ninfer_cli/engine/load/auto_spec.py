"""`--spec auto`: chooses the best drafter that the memory can spare, once the model is placed without one."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from ninfer_cli.artifact.summary import bound_totals
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.disk.folder import entry_counts
from ninfer_cli.engine.cache.disk.key import disk_key
from ninfer_cli.engine.load.memory import Fitter, MemoryLayout, held_bytes
from ninfer_cli.engine.load.weights import automatic_specs
from ninfer_cli.engine.spec.config import DRAFT_TOKENS, SpecConfig
from ninfer_cli.ops.offload import Offload

KEPT_SHARE, KEPT_AMPLE_SHARE = 0.7, 0.98
"""Drafts must leave the first share of the KV cache, and the second of its part that is not beyond `Fitter.ample`."""


def with_drafts(fitter: Fitter, plain: MemoryLayout) -> MemoryLayout:
    """Keep the prefill chunk, the slots and the weights' places of `plain`, which `fitter` has laid out."""
    artifact, options = fitter.artifact, fitter.options
    if artifact.pooling is not None:
        return plain
    layouts = _layouts(fitter, plain)
    best, passed_over = next(layouts)
    chosen = best
    if options.disk and options.prefix_cache and (stored := entry_counts(options.disk.path)):
        fitting = [best, *(layout for layout, _ in layouts)]
        chosen = max(fitting, key=lambda layout: stored[disk_key(artifact, options, layout)])
        if chosen is not best:
            way = f"--spec {best.spec.name} would start it afresh"
            passed_over = [f"the disk cache in {options.disk.path} was written so, and {way}"]
    return replace(chosen, spec_notice=_notice(chosen.spec, passed_over), fallback=plain.fallback)


def _layouts(fitter: Fitter, plain: MemoryLayout) -> Iterator[tuple[MemoryLayout, list[str]]]:
    """Yield the layouts that fit, from the best drafter's to `plain`, each with why better ones do not."""
    faults = [reason for kind, reason in fitter.artifact.left_out.items() if kind in DRAFT_TOKENS]
    too_large: list[str] = []
    for spec in automatic_specs(fitter.artifact, fitter.options):
        try:
            layout = _beside(fitter.with_spec(spec), plain)
        except NinferError as error:
            faults.append(f"{spec.name} cannot run: {error}")
            continue
        if layout is None:
            too_large.append(f"--spec {spec.name}")
        else:
            yield layout, faults + _shortage(too_large)
    yield plain, faults + _shortage(too_large)


def _beside(fitter: Fitter, plain: MemoryLayout) -> MemoryLayout | None:
    offloaded, drafter = plain.offloaded, fitter.spec.drafter
    if offloaded.experts or offloaded.streamed:
        return None
    least = max(fitter.needed, ceil(KEPT_SHARE * plain.pages), ceil(KEPT_AMPLE_SHARE * min(plain.pages, fitter.ample)))
    # On a full card, `plain` may have had to leave less than the usual headroom.
    left = (gpu.free - held_bytes(gpu, plain.pages) for gpu in plain.plan.parts or (plain.plan,))
    headroom = min(fitter.preferred_headroom, *left)
    weights = bound_totals(fitter.artifact.directory, f"{drafter}/")["bytes"] if drafter else 0
    if held_bytes(plain.plan, least) + weights + headroom > plain.plan.free:
        return None  # This saves the time of a plan.
    offload = Offload(embedding=True) if offloaded.embedding else None
    planned = fitter.planned(plain.prefill_chunk, plain.config.slots, offload)
    layout = fitter.layout(planned, fitter.pages(planned, headroom))
    return (
        layout if layout.pages >= min(least, fitter.wanted_pages(planned)) and layout.offloaded == offloaded else None
    )


def _shortage(flags: list[str]) -> list[str]:
    return [f"{' or '.join(flags)} would take memory from the context or the weights"] if flags else []


def _notice(spec: SpecConfig, passed_over: list[str]) -> str | None:
    if spec.drafter is None and not passed_over:
        return None  # There was nothing to choose from.
    if spec.name is None:
        return "; ".join(["decoding without drafts", *passed_over])
    source = f"{spec.drafter} and n-grams" if spec.drafter and spec.ngram_drafts else spec.drafter or "n-grams"
    return "; ".join([f"drafting with {source}, which --spec none turns off", *passed_over])
