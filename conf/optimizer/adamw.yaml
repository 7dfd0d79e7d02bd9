_target_: torch.optim.AdamW
lr: ${recipe.lr}
weight_decay: ${recipe.weight_decay}
