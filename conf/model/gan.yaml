_target_: tasks.gan.mlps
width: 128
