# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  _target_: tasks.semi_supervised.SemiSupervised
  root: data
  labels: 50
  weight: 1
  ramp: 500
  confidence: 0.8
  noise: 0.3
train:
  steps: 3000
  batch_size: 64
  eval_every: 200
