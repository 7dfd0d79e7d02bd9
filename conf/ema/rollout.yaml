# The first average acts: it collects an RL task's rollouts.
strategy: rollout
schedule:
  _target_: ema.Constant
decay: 0.9
