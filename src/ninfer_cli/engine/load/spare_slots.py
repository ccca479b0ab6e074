"""Adds slots to a layout out of spare memory, so that a sequence that runs alone loses nothing to them."""

from dataclasses import replace

from ninfer_cli.engine.load.memory import SLOT_SCRATCH_BYTES, SLOTS_SHARE, Fitter, MemoryLayout, held_bytes
from ninfer_cli.ops.backend import MemoryPlan


def with_spare_slots(fitter: Fitter, layout: MemoryLayout) -> MemoryLayout:
    """Keep the context, the prefill chunk and the weights' places, and spend a share of what is left on slots.

    Up to half of that share buys pages for them. The rest of the spare memory stays free for other programs.
    """
    if not fitter.options.spare_slots or layout.offloaded.total:
        return layout
    slots = fitter.factory.max_slots
    more_pages = max(fitter.shared_pages(slots) - layout.pages, 0)
    budgets = []
    for gpu in _gpus(layout.plan):
        held = held_bytes(gpu, layout.pages)
        share = (gpu.free - fitter.preferred_headroom - held) // SLOTS_SHARE
        for_state = share - min(share // 2, more_pages * gpu.page)
        slots = min(slots, 1 + for_state // (gpu.state + SLOT_SCRATCH_BYTES))
        budgets.append(held + share)
    while slots > 1:
        planned = fitter.planned(layout.prefill_chunk, slots)
        gpus = zip(_gpus(planned.plan), budgets, strict=True)
        left = [(budget - held_bytes(gpu, layout.pages), gpu.page) for gpu, budget in gpus]
        if all(size >= 0 for size, _ in left):
            pages = min([fitter.shared_pages(slots), *(layout.pages + size // page for size, page in left if page)])
            return replace(fitter.layout(planned, max(pages, layout.pages)), spec_notice=layout.spec_notice)
        slots = slots * 3 // 4
    return layout


def _gpus(plan: MemoryPlan) -> tuple[MemoryPlan, ...]:
    return plan.parts or (plan,)
