"""Candidates and a score give a table and a winner."""

import math
import random

import pytest

from ema.posthoc import candidates, search
from ema.posthoc.search import Trial


@pytest.mark.parametrize(("direction", "expected"), [("min", "low"), ("max", "high")])
def test_the_winner_is_the_first_best(direction, expected):
    table = {"nan": Trial(math.nan), "low": Trial(1), "high": Trial(2), "tie": Trial(1)}
    assert search.winner(table, direction) == expected


def test_thirty_evaluations_come_near_the_best_of_three_hundred():
    grid = [[f"{end} {length}" for length in range(10)] for end in range(30)]
    draws, ranks = random.Random(0), []
    for _ in range(100):
        best_end, best_length = draws.uniform(0, 32), draws.uniform(-1, 10)

        def score(name, best_end=best_end, best_length=best_length):
            end, length = map(int, name.split())
            late, long = (end - best_end) / 8, (length - best_length) / 3
            return Trial(late**2 + long**2 - late * long)  # a later end wants a longer average

        table = search.explore(grid, score, "min", {})
        assert len(table) <= search.BUDGET == search.size(grid, {})
        found = table[search.winner(table, "min")].score
        ranks.append(sum(score(name).score < found for row in grid for name in row))
    assert ranks.count(0) >= 85 and max(ranks) <= 5


def test_known_weights_win_unless_they_are_beaten_and_a_small_grid_is_tried_whole():
    grid, known = [["a"], ["b", "c", "d"]], {"evaluated": Trial(1), "b": Trial(3)}
    scored = []
    table = search.explore(grid, lambda name: scored.append(name) or Trial(1), "min", known)
    assert sorted(scored) == ["a", "c", "d"] and search.winner(table, "min") == "evaluated"


def test_the_grids_for_checkpoints_stay_small():
    assert candidates.decays_for_checkpoints(range(0, 401, 25)) == [0.96, 0.98, 0.99, 0.995]
    assert candidates.counts_for_checkpoints(12) == [2, 4, 8]
    assert len(candidates.counts_for_checkpoints(1000)) == 6


def test_the_last_row_is_searched_at_the_same_lengths_as_the_others():
    rows = candidates.of_recording(range(600, 12001, 600))
    lengths = list(rows[-1])

    def score(name):
        kind, step = candidates.split(name)
        return Trial(abs(lengths.index(kind) - 8.6) + 3 * (kind == "mean") - (step or 12000) / 9000)

    table = search.explore(list(map(list, rows)), score, "min", {})
    assert search.winner(table, "min") == "power-0.25"
