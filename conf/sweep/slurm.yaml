# @package _global_
# One Slurm job for each run. At the time limit it saves, is requeued, and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm
  - _self_

hydra:
  launcher:
    timeout_min: 240
    cpus_per_task: 4
    gpus_per_node: 1
    signal_delay_s: 120
    max_num_timeout: 10
