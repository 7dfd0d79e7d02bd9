# Averages its own iterates in place of a falling rate. It needs the extra `schedulefree`.
_target_: trainer.optim.schedule_free
lr: ${recipe.lr}
weight_decay: ${recipe.weight_decay}
warmup_steps: 100
