_target_: tasks.models.vision.mlp
width: 128
depth: 2
