"""Train a model, and compare its weight averages (EMA) with the raw weights.

  python -m trainer +ema=warmup                                 raw against EMA
  python -m trainer +ema=auto                                   finds the best decay
  python -m trainer +ema=constant 'ema.decay=[0.9,0.99,0.999]'  three decays, one run
  python -m trainer -m +ema=warmup ema.decay=0.9,0.99 seed=0,1  a sweep
  python -m trainer task=ppo +ema=rollout

Commands, each with its own --help:

  compare RUN_OR_SWEEP...     means over seeds, and differences from raw
  resume RUN [train.steps=N]  go on from the last checkpoint
  export RUN -o FILE|FOLDER   write weights for PyTorch, or for their own library
  evaluate RUN                score saved weights again
  posthoc RUN                 rebuild other averages from a +ema=posthoc run
  average SOURCE... -o OUT    average the checkpoints of any run, or make a soup of runs
  doctor [--device DEVICE]    check this machine, for a bug report

Groups (group=option):

{groups}

Common settings (key=value):

  seed  optimizer.lr  task.root  train.steps  train.epochs  train.batch_size
  train.eval_every  train.patience  train.precision  ema.decay  ema.strategy
  checkpoint.every  loggers  hydra.run.dir

Flags:

  -m                  sweep over comma-separated values
  --cfg job           print every setting, and do not train
  --config-dir DIR    add your own configs
  --hydra-help        Hydra's other flags
"""

from trainer.config.paths import BUILT_IN


def page() -> str:
    """The text above. Hydra's own takes over a second, to list the groups of all its plugins."""
    groups = sorted(path for path in BUILT_IN.iterdir() if path.is_dir())
    options = {g.name: sorted(file.stem for file in g.glob("*.yaml")) for g in groups}
    listed = "\n".join(f"  {group}: {', '.join(names)}" for group, names in options.items())
    return str(__doc__).rstrip().format(groups=listed)
