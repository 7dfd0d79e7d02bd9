# `python -m trainer --cfg job` prints every setting, and docs/configuration.md explains them.
defaults:
  - ema_trainer_defaults  # seed, train, checkpoint, ema and recipe, from trainer/config/schema.py
  - _self_
  - model: cnn
  - optimizer: adamw
  - lr_schedule: constant
  - task: digits
  - ema: none
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none

train:
  tf32: true

hydra:
  output_subdir: null  # Hydra would overwrite it before the job can refuse the folder
  job:
    name: trainer
    chdir: false
  run:
    dir: outputs/${launch:}_${slug:${hydra.job.override_dirname}}
  sweep:
    dir: outputs/${launch:}_sweep
    subdir: ${job_folder:${hydra.job.num},${hydra.overrides.task},${hydra.job.override_dirname},${hydra.sweep.dir}}
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
  callbacks:
    preflight:
      _target_: trainer.cli.preflight.Preflight
