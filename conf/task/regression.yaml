# @package _global_
# Predict numbers from your own (input, target) pairs: task=regression task.data._target_=your.Dataset
defaults:
  - /task/dataset@task
  - override /model: mlp
  - _self_

task:
  _target_: tasks.regression.Regression
