import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from jcomposer.core.timeline.batch_plan import BatchPlan
from jcomposer.data.pipeline.order import Groups, Scrambled, shuffled


@given(st.integers(1, 40_000), st.integers(0, 2**32 - 1), st.integers(0, 39_999))
def test_a_scrambled_order_has_each_row_once_wherever_it_is_cut(size, seed, cut):
    order, cut = Scrambled(size, seed, 0), cut % size
    np.testing.assert_array_equal(np.sort(order[:]), np.arange(size))
    np.testing.assert_array_equal(order[cut : cut + 20_000], order[:][cut : cut + 20_000])


@pytest.mark.parametrize("size", [2**20 + 1, 10**10])
def test_a_row_says_nothing_of_its_place_of_the_next_row_or_of_another_epoch_or_seed(size):
    rows, *others = (shuffled(size, *draw)[:100_000] / size for draw in [(0, 0), (0, 1), (1, 0)])
    for other in (np.linspace(0, 1, len(rows)), np.roll(rows, 1), *others):
        cells = np.histogram2d(rows, other, 20, [(0, 1), (0, 1)])[0]
        assert stats.chisquare(cells.ravel()).pvalue > 1e-3


def test_the_order_is_the_one_that_saved_runs_go_on_with():
    assert shuffled(2**20, 3, 1)[:3].tolist() == [809941, 458693, 602702]
    assert shuffled(2**20 + 1, 3, 1)[:3].tolist() == [127351, 17260, 912678]


def test_an_epoch_of_ten_billion_rows_takes_little_memory():
    tracemalloc.start()
    try:
        groups = Groups.of(BatchPlan(8, 10**10), 0, 0, shuffled(10**10, 0, 0))
        assert (len(groups), len(groups[-1])) == (10**10 // 8, 8)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
