# PPO's default: at a constant rate it can unlearn a solved task. This falls to a tenth and stays
# there, whatever train.steps is, so that a run can be made longer.
_target_: trainer.lr.cosine
steps: 3600
warmup: 0
final: 0.1
