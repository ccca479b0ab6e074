"""The search for each group's scale."""

from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from ninfer_cli.artifact.quant.formats import Q4, Q5, Q6, Q8
from ninfer_cli.artifact.quant.quantise import FULL_SEARCH, QUICK_SEARCH, UnrepresentableError, encode, quantise

FORMATS = pytest.mark.parametrize("format", [Q4, Q5, Q6], ids=lambda format: format.short_name)
SEARCHES = pytest.mark.parametrize("search", [FULL_SEARCH, QUICK_SEARCH], ids=["full", "quick"])


def heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(6, shape).astype(np.float32)


def rounded(format, values, search=(), importance=None):
    return format.decode(encode(format, values, search, importance), values.shape[1])


def weighted_errors(values, decoded):
    """Each group's squared errors, weighted by its values' magnitudes."""
    return (np.abs(values) * np.square(decoded - values, dtype=np.float64)).reshape(-1, 64).sum(axis=1)


@FORMATS
def test_each_longer_search_errs_less(format):
    values = heavy_tailed(64, 512)
    for shorter, longer in pairwise(rounded(format, values, search) for search in ((), QUICK_SEARCH, FULL_SEARCH)):
        before, after = weighted_errors(values, shorter), weighted_errors(values, longer)
        assert (after <= 1.05 * before).all()  # A scale is rounded to fp16 after it is chosen.
        assert after.sum() < before.sum()
        assert np.square(longer - values).sum() < np.square(shorter - values).sum()


@FORMATS
def test_an_important_column_errs_less_and_only_its_group_changes(format):
    values, importance = heavy_tailed(300, 130), np.ones(130, np.float32)
    importance[70] = 1000
    plain, weighed = rounded(format, values, FULL_SEARCH), rounded(format, values, FULL_SEARCH, importance)
    before, after = np.square(plain - values), np.square(weighed - values)
    assert after[:, 70].sum() < 0.5 * before[:, 70].sum()
    assert after[:, 64:128].sum() < 2 * before[:, 64:128].sum()
    assert np.array_equal(np.delete(plain, range(64, 128), 1), np.delete(weighed, range(64, 128), 1))


def test_it_comes_close_to_the_best_of_all_scales():
    groups = heavy_tailed(100, 64)
    ratios = np.linspace(0.08, 0.2, 300)
    scales = np.abs(groups).max(axis=1, keepdims=True) * np.concatenate([ratios, -ratios])[:, None, None]
    best = np.min([weighted_errors(groups, np.rint(groups / scale).clip(-8, 7) * scale) for scale in scales], axis=0)
    assert weighted_errors(groups, rounded(Q4, groups, FULL_SEARCH)).sum() <= 1.1 * best.sum()


def test_it_errs_less_than_ggml_s_q4_0_on_groups_of_the_same_values():
    blocks = heavy_tailed(256, 32)
    theirs = dequantize(quantize(blocks, GGMLQuantizationType.Q4_0), GGMLQuantizationType.Q4_0)
    groups, theirs = np.tile(blocks, 2), np.tile(theirs, 2)
    ours = rounded(Q4, groups, FULL_SEARCH)
    assert weighted_errors(groups, ours).sum() < weighted_errors(groups, theirs).sum()


@FORMATS
@SEARCHES
def test_values_that_the_format_holds_are_kept_exactly(format, search):
    """These are a model that was trained for such codes, or was quantised once before."""
    random, top = np.random.default_rng(0), 2 ** (format.bits - 1) - 1
    codes = random.integers(-top, top + 1, (40, 64))
    codes[:, 0] = np.resize([-top - 1, top], 40)
    values = (codes * random.standard_normal((40, 1)).astype(np.float16).astype(np.float32)).astype(np.float32)
    assert np.array_equal(rounded(format, values, search), values)


@FORMATS
@SEARCHES
def test_a_row_does_not_depend_on_those_beside_it(format, search, monkeypatch):
    values = heavy_tailed(9, 130)
    together = rounded(format, values, search)
    monkeypatch.setattr("ninfer_cli.artifact.quant.quantise.SEARCH_GROUPS", 2)
    assert np.array_equal(np.concatenate([rounded(format, row[None], search) for row in values]), together)


@FORMATS
def test_zeros_padding_and_tiny_values(format):
    values = np.zeros((4, 130), np.float32)
    values[1:, 0] = 1e-42, 3 * 2.0**-24, 1
    codes, scales = quantise(format, values, FULL_SEARCH)
    assert not codes[:, 1:].any()
    assert not scales.view(np.uint16)[:, 1:].any()
    assert rounded(format, values, FULL_SEARCH)[:, 0].tolist() == [0, 0, 3 * 2.0**-24, pytest.approx(1, rel=2**-11)]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3.4e38, 1e6])
def test_values_that_cannot_be_stored_are_refused(value):
    with pytest.raises(UnrepresentableError):
        encode(Q4, np.array([[1, value]], np.float32), FULL_SEARCH)


def test_q8_keeps_the_bytes_whose_digests_are_published():
    values = heavy_tailed(8, 256)
    np.testing.assert_equal(encode(Q8, values, FULL_SEARCH), encode(Q8, values))
