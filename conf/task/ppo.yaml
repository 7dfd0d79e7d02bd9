# @package _global_
defaults:
  - override /model: actor_critic
  - override /lr_schedule: settle
  - _self_

task:
  _target_: tasks.ppo.PPO
  env: CartPole-v1
  envs: 8
  horizon: 128
  epochs: 10
  gamma: 0.98
  gae_lambda: 0.8
  clip: 0.2
  value_weight: 0.5
  entropy_weight: 0
  episodes: 10
train:
  steps: 4000  # 100 rollouts of 40 steps
  batch_size: 256
  eval_every: 200
  log_every: 40
recipe:
  lr: 1e-3
  weight_decay: 0
