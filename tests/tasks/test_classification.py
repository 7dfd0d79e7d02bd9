import itertools

import torch

from tasks.classification import shift_and_flip


def test_shifts_reach_every_neighbour():
    batch = torch.zeros(200, 1, 5, 5)
    batch[:, 0, 2, 1] = 1
    for flip, columns in ((False, range(3)), (True, range(5))):
        moved = shift_and_flip(batch, 1, flip, torch.Generator().manual_seed(0)).nonzero()[:, 2:]
        assert set(map(tuple, moved.tolist())) == set(itertools.product((1, 2, 3), columns))
