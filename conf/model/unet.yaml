_target_: tasks.models.denoisers.UNet
width: 16
