# min(decay, 1 - (1 + (n - 1) / inv_gamma) ** -power)
strategy: state_dict
schedule:
  _target_: ema.InversePower
  inv_gamma: 1
  power: 0.6666666666666666
decay: 0.999
