# @package _global_
defaults:
  - override /model: residual_mlp
  - _self_

task:
  _target_: tasks.diffusion.Diffusion
  data: digits
  root: data
  image_size: null
  samples: 2048
  sampling_steps: 12
  components: 32
  workers: 0
  eval_batch_size: 512
train:
  steps: 12000
  batch_size: 128
  eval_every: 600
  log_every: 100
recipe:
  lr: 2e-3
