"""Handing the command line to Hydra, which calls `job.main` once or for each job of a sweep."""

import os
import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from trainer import hydra_private
from trainer.cli import folders, job, overrides, sources
from trainer.cli.preflight import Preflight, explain
from trainer.config.paths import BUILT_IN, put_last
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store.run import Run


def main(arguments: list[str]) -> None:
    options, flags = _parse(arguments)
    sweeping = options.multirun or "hydra.mode=MULTIRUN" in options.overrides
    settings = [overrides.normalise(override, sweeping) for override in options.overrides]
    if options.config_path:
        raise UserError("--config-path would drop the built-in configs; use --config-dir")
    os.environ.pop(sources.USER_FOLDER_VARIABLE, None)
    if folder := options.config_dir:
        if not Path(folder).is_dir():
            raise UserError(f"--config-dir is {folder}, which is no folder")
        os.environ[sources.USER_FOLDER_VARIABLE] = str(Path(folder).resolve())
        put_last(*job.module_folders())
    os.environ[folders.LAUNCH] = folders.launch_id()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here instead of being printed
    sources.FileConfigSource.install()
    Preflight.sweep_folder = None
    sys.argv[1:] = [*settings, *_excluded_from_name(settings), *flags]
    try:
        hydra.main(str(BUILT_IN), "config", version_base="1.3")(job.main)()
    except job.JobFailed as first:  # Hydra raises only a sweep's first failure
        raise UserError(_failures()[0] or str(first)) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain(error, settings)) from None
    listed, all_failed = _failures()  # a search goes on past them
    if all_failed:
        raise UserError(listed)
    if listed:
        print(f"warning: {listed}", file=sys.stderr)


def _excluded_from_name(settings: list[str]) -> list[str]:
    """An override that keeps interpolations, and so any secrets, out of the folder's name."""
    keys = [overrides.parse(each).key_or_group for each in settings if "${" in each]
    return [f"hydra.job.config.override_dirname.exclude_keys=[{','.join(keys)}]"] if keys else []


def _parse(arguments: list[str]) -> tuple[Namespace, list[str]]:
    """Hydra's options, and the flags alone, since Hydra allows no flag between two overrides."""
    arguments = [  # or --info would take the next override for its value
        "--info=all" if argument in ("--info", "-i") and "=" in following else argument
        for argument, following in pairwise([*arguments, ""])
    ]
    options = hydra_private.argument_parser().parse_intermixed_args(arguments)
    return options, [argument for argument in arguments if argument not in options.overrides]


def _failures() -> tuple[str, bool]:
    """A list of the sweep's jobs that failed, if there are any, and whether all did."""
    runs = Run.find(Preflight.sweep_folder) if Preflight.sweep_folder and ranks.IS_MAIN else []
    failed = [(run, run.summary()) for run in runs if run.summary().get("status") == "failed"]
    lines = [f"  {run}: {summary['error']}" for run, summary in failed]
    listed = "\n".join([f"{len(failed)} of {len(runs)} jobs failed", *lines]) if lines else ""
    return listed, 0 < len(failed) == len(runs)
