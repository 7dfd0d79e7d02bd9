# @package _global_
# Starts from a run of task=diffusion: task=reward +ema=rollout_linear train.init_from=RUN
defaults:
  - override /model: residual_mlp
  - _self_

task:
  _target_: tasks.reward.Reward
  reward:
    _target_: tasks.scorers.ClassProbability
    _partial_: true
  rollout: 256
  steps_per_rollout: 2
  beta: 1
  reference_weight: 0.1
  data: digits
  root: data
  image_size: null
  samples: 512
  sampling_steps: 5
  components: 32
  eval_batch_size: 512
train:
  steps: 300
  batch_size: 128
  eval_every: 20
  log_every: 10
  clip: 1
recipe:
  lr: 3e-4
