"""Runs prompts with images through a small tower."""

from dataclasses import replace

import numpy as np

from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.schedule.images import PromptImages
from tests.support.backends import Driver

SMALL = VisionOptions(max_merged=64)


def scene_logits(runtime, token_ids, images, chunks):
    """In passes that end at these tokens, and then token by token."""
    driver, shown, rows = Driver(runtime), PromptImages(images, runtime.tower), []
    ends = [*chunks, *range(chunks[-1] + 1, len(token_ids) + 1)]
    for start, end in zip([0, *ends], ends, strict=False):
        span = replace(driver.span(token_ids, start, end), shift=shown.shift)
        if start < shown.end:
            span = replace(span, positions=shown.positions(start, end), embedded=shown.embedded(start, end))
        rows.append(runtime.backend.logits([span]))
    return np.concatenate(rows)
