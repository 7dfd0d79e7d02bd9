_target_: timm.create_model
model_name: resnet18
pretrained: false
num_classes: auto
in_chans: auto
