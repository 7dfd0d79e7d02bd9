"""The released path of the callback that conf/config.yaml names."""

from trainer.cli.preflight import Preflight

__all__ = ["Preflight"]
