import math

import pytest
import torch

from trainer import lr


def test_cosine_learning_rate():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    factor = lr.cosine(optimizer, steps=110, warmup=10, final=0.1).lr_lambdas[0]
    expected = [0.1, 1, 0.1 + 0.9 * math.cos(math.pi / 8) ** 2, 0.1, 0.1]
    assert [factor(step) for step in (0, 9, 35, 110, 500)] == pytest.approx(expected)
