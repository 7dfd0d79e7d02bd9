"""Every private part of Hydra that the trainer leans on, each with its reason.

They are why pyproject.toml holds Hydra below 1.4.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _locate, get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

locate = _locate  # the public get_object is this, but also logs each failure to the terminal
argument_parser = get_args_parser  # hydra.main offers no way to see its flags before it runs


class FileSource(FileConfigSource):
    """A plugin may add a scheme, but has no way to change how --config-dir's files are read."""

    @classmethod
    def install(cls) -> None:
        SourcesRegistry.instance().types["file"] = cls

    file_name = staticmethod(FileConfigSource._normalize_file_name)
    header = staticmethod(FileConfigSource._get_header_dict)


def sweep_jobs(overrides: list[Override]) -> list[list[str]]:
    """Each job's overrides. A callback is told that a sweep starts, but not of its jobs."""
    return BasicSweeper.split_arguments(overrides, max_batch_size=None)[0]


@contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:...}` resolve before the job starts. `set_config` would freeze the config."""
    holder = HydraConfig.instance()
    before, holder.cfg = holder.cfg, config  # type: ignore[assignment]
    try:
        yield
    finally:
        holder.cfg = before


def literal(text: str) -> str:
    """Escaped for `instantiate`, which resolves each string twice."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 4 + "\\" * 3 + "${", text)
