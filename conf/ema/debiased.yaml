# A constant decay in which the initial weights have no share.
strategy: state_dict
schedule:
  _target_: ema.Debiased
decay: 0.99
