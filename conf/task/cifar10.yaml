# @package _global_
defaults:
  - /task/digits@task
  - _self_

task:
  data: cifar10
  root: data
  shift: 2
  flip: true
train:
  steps: 7200
  batch_size: 64
  eval_every: 400
