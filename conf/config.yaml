# docs/configuration.md explains every key.
defaults:
  - _self_
  - model: cnn
  - optimizer: adamw
  - lr_schedule: constant
  - task: digits
  - ema: none
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none

seed: 0
imports: []  # modules to import first, such as one that registers a strategy

train:
  steps: 3000
  batch_size: 32  # over all ranks; a step takes `accumulate` batches
  accumulate: 1
  eval_every: 100
  log_every: 20
  clip: null
  precision: fp32
  compile: false
  device: auto
  parallel: ddp  # under torchrun
  max_skips: 10
  init_from: null
  init_weights: averaged

checkpoint:
  every: 1000
  keep: 2

ema:
  strategy: null
  schedule: null  # called with each value of `decay`
  decay: null
  sigma_rel: null
  half_life: null  # in samples
  every: 1
  start: 0
  dtype: null
  device: null
  include: null
  exclude: null
  check_finite: false
  buffers: average
  recompute_batches: 50
  sync_every: null
  switch_every: null
  snapshot_every: null
  snapshot_dtype: float32
  options: {}  # for a strategy of your own

# What a task or model asks of AdamW, so that `optimizer=sgd` does not inherit it.
recipe:
  lr: 3e-3
  weight_decay: 0.01

hydra:
  output_subdir: null  # Hydra would overwrite it before the job can refuse the folder
  job:
    name: trainer
    chdir: false
  run:
    dir: outputs/${launch:}_${slug:${hydra.job.override_dirname}}
  sweep:
    dir: outputs/${launch:}_sweep
    subdir: ${hydra.job.num}_${slug:${hydra.job.override_dirname}}
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
  callbacks:
    preflight:
      _target_: trainer.preflight.Preflight
