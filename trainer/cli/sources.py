"""How Hydra reads config files here: as editors save them, within limits, and without secrets."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, OmegaConf

from trainer import hydra_private
from trainer.config import secrets
from trainer.config.paths import BUILT_IN
from trainer.errors import UserError

USER_FOLDER_VARIABLE = "EMA_TRAINER_CONFIG_DIR"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 10_000, 32


# Hydra keeps a replaced source registered only if the class has the original's name.
class FileConfigSource(hydra_private.FileSource):
    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            return super().load_config(config_path)
        name = self.file_name(config_path)
        path = Path(self.path, name).resolve()
        if (users := os.environ.get(USER_FOLDER_VARIABLE)) and path.is_relative_to(BUILT_IN):
            own = Path(users, name).resolve()
            if own.is_file() and own != path:
                raise UserError(f"{own} is hidden by the built-in {name}; give it another name")
        text, config = read_yaml(path)
        plain: Any = OmegaConf.to_container(config)
        if (safe := secrets.concealed(plain, str(Path(name).parent))) != plain:
            config = OmegaConf.create(safe)
        # Hydra stops looking for `# @package` at a document marker.
        header = self.header(re.sub(r"(?m)^---\s*$", "", text))
        return ConfigResult(self.provider, self.full_path(), config, header)


def read_yaml(path: Path) -> tuple[str, Container]:
    """The file's text, without the BOM that would disable a first-line `# @package`."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes; keep data out of configs")
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))
        _check_size(path, text)
        return text, OmegaConf.create(text)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it as UTF-8") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {problem}") from None


def _check_size(path: Path, text: str) -> None:
    """Counts values as they would be with aliases expanded, without expanding them."""
    count = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # if it is used inside itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = count - before
        if isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_VALUES or len(unclosed) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values and {MAX_DEPTH} levels"
            raise UserError(f"{path} is too big; keep a config within {limits}")
