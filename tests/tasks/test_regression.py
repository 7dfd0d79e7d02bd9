import numpy as np
import pytest
import torch
from torch import nn

import tasks
from tasks.regression import Regression


def sums():
    """As numpy gives them: float64 inputs, and plain numbers as targets."""
    inputs = np.random.default_rng(0).normal(size=(200, 3))
    return [(row, float(row.sum())) for row in inputs]


def test_regression_from_the_command_line(cli):
    data = f"task.data._target_={__name__}.sums"
    assert "use task=regression" in cli.fails(f"task=dataset model=mlp {data}")
    output = cli(f"task=regression {data} +ema=warmup train.steps=200 hydra.run.dir=run")
    assert "Data: 161 train, 18 val, 21 test samples" in output
    line = f"task=regression {data} model.depth=0 optimizer.lr=0.1 train.steps=200"
    assert cli.train("linear", line).summary()["metrics"]["raw"]["test"]["mae"] < 0.02


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 2)])
def test_the_errors_of_a_model_that_gives_zeros(shape):
    task = Regression(
        torch.utils.data.TensorDataset(torch.ones(20, 3), torch.full((20, *shape), -3))
    )
    model = nn.Linear(3, task.model_arguments()["out_features"])
    nn.utils.vector_to_parameters(torch.zeros(4 * model.out_features), model.parameters())
    task.setup(model, tasks.Context(torch.device("cpu"), 0, batch_size=4))
    with torch.no_grad():
        assert task.evaluate(model, "val") == {"loss": 9, "mae": 3}
        with pytest.raises(ValueError, match="one output for each number"):
            task.evaluate(nn.Linear(3, 5), "val")
