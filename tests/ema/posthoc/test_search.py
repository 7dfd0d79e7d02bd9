"""Candidates and a score give a table and a winner."""

import math

import pytest

from ema.posthoc import search
from ema.posthoc.search import Trial


def test_each_candidate_is_scored_in_order_and_reported():
    heard = []
    table = search.search({"a": 3, "b": 1}, lambda x: Trial(2.0 * x), lambda *a: heard.append(a))
    assert table == {"a": Trial(6.0), "b": Trial(2.0)}
    assert heard == [(1, "a", Trial(6.0)), (2, "b", Trial(2.0))]


@pytest.mark.parametrize(("direction", "expected"), [("min", "low"), ("max", "high")])
def test_the_winner_is_the_first_best_of_those_that_may_win(direction, expected):
    table = {"nan": Trial(math.nan), "skipped": Trial(None), "low": Trial(1), "high": Trial(2)}
    table |= {"tie": Trial(1), "lowest": Trial(0, eligible=False), "top": Trial(3, eligible=False)}
    assert search.winner(table, direction) == expected
    assert search.winner({"skipped": Trial(None)}, direction) is None


def test_the_grids_for_checkpoints_stay_small():
    assert search.decays_for_checkpoints(range(0, 401, 25)) == [0.96, 0.98, 0.99, 0.995]
    assert search.counts_for_checkpoints(12) == [2, 4, 8]
    assert len(search.counts_for_checkpoints(1000)) == 6
