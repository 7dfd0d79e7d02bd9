_target_: tasks.models.vision.cnn
width: 16
hidden: 0
