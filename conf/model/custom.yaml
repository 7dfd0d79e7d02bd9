# model=custom model._target_=your.Model +model.width=32
_target_: ???
