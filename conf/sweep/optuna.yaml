# @package _global_
# A search on the selected validation metric, over overrides such as 'optimizer.lr=interval(...)'.
defaults:
  - override /hydra/sweeper: optuna
  - _self_

hydra:
  sweeper:
    direction: minimize  # maximize for task=ppo
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
