# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  data: mnist
  root: data
train:
  steps: 3600
  batch_size: 64
  eval_every: 200
