# Records snapshots for `python -m trainer posthoc`. Any ema.decay is tracked live as well.
strategy: state_dict
schedule:
  _target_: ema.Constant
sigma_rel: 0.05
snapshot_every: ${train.eval_every}
