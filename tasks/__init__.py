"""What is learned: data, a loss and an evaluation. Knows nothing of Hydra or of averaging."""

from tasks import randomness
from tasks.base import Context, Task
from tasks.dataset import DatasetTask
from tasks.measured import Measured
from tasks.needs import Needs

__all__ = ["Context", "DatasetTask", "Measured", "Needs", "Task", "randomness"]
