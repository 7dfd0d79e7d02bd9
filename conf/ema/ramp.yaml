# decay * (1 - exp(-n / warmups)), for runs many times longer than warmups.
strategy: state_dict
schedule:
  _target_: ema.Ramp
  warmups: 2000
decay: 0.9999
