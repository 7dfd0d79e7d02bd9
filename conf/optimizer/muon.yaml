# Muon for the hidden matrices and AdamW for the rest, scaled so that AdamW's rate suits both.
_target_: trainer.optim.Muon
lr: ${recipe.lr}
weight_decay: ${recipe.weight_decay}
adjust_lr_fn: match_rms_adamw
