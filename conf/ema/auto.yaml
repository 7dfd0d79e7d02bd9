# No decay to choose: records snapshots, and selects the best average of them when the run ends.
strategy: state_dict
schedule:
  _target_: ema.Constant
sigma_rel: 0.05
snapshot_every: ${train.eval_every}
snapshot_limit: 30
search: true
