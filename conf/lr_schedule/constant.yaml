_target_: trainer.lr.constant
warmup: 0
