_target_: tasks.models.denoisers.ResidualMLP
width: 128
depth: 2
