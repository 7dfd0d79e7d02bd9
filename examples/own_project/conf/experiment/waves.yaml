# @package _global_
# From examples/own_project: python -m trainer --config-dir conf experiment=waves
defaults:
  - override /model: custom
  - override /task: dataset
  - override /ema: constant
  - _self_

imports: [waves]  # registers the strategy

task:
  _target_: waves.Regression
  data:
    _target_: waves.NoisyWave
    size: 4000
    noise: 0.3
model:
  _target_: waves.Network
  width: 32
optimizer:
  lr: 0.03
ema:
  strategy: without_biases
  schedule:
    _target_: waves.TwoPhases
    until: 200
  decay: [0.9, 0.99]
train:
  steps: 1000
