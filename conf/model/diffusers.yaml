# Any argument of diffusers.UNet2DModel may be added, as in +model.layers_per_block=2.
_target_: tasks.models.diffusers.unet
width: 32
