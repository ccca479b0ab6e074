"""Computes the masks of several of llguidance's matchers at once, on threads that do not hold the GIL."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MAX_THREADS = 8


class MaskPool:
    """The threads start at their first use. A matcher that fails is left in its error state, and nothing is raised."""

    def __init__(self, tokenizer_size: int) -> None:
        self._end_token = tokenizer_size
        self._words = self._end_token // 32 + 1

    def next_masks(self, matchers: Sequence["LLMatcher"]) -> NDArray[np.uint32]:
        """[matchers, words]: the mask for each one's next token."""
        masks = np.empty((len(matchers), self._words), np.uint32)
        if rows := [(matcher, row) for row, matcher in enumerate(matchers)]:
            self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks.strides[0], len(rows))
        return masks

    def masks_along(self, paths: Sequence[tuple["LLMatcher", list[int]]]) -> NDArray[np.uint32]:
        """[paths, positions, words]: each matcher's next mask, and one after each token that it allows.

        The matchers are rolled back, so they must compute no mask afterwards.
        """
        positions = 2 + max((len(tokens) for _, tokens in paths), default=0)
        masks = np.zeros((len(paths), positions, self._words), np.uint32)
        if rows := [(matcher, at * positions, self._known(tokens)) for at, (matcher, tokens) in enumerate(paths)]:
            self._executor.unsafe_compute_mask_ptr_with_draft_token(
                rows, masks.ctypes.data, masks.strides[1], len(rows) * positions
            )
        return masks

    def _known(self, tokens: list[int]) -> list[int]:
        """llguidance fails on an id past the vocabulary, and takes no empty list. The end token stands in for both."""
        return [min(token, self._end_token) for token in tokens] or [self._end_token]

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(os.cpu_count() or 1, MAX_THREADS))
