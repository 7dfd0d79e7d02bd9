_target_: tasks.models.vision.torchvision_model
name: resnet18
weights: null  # or DEFAULT, for pretrained ones
