# @package _global_
# Jobs side by side on this machine.
defaults:
  - override /hydra/launcher: joblib
  - _self_

hydra:
  launcher:
    n_jobs: 2
