# Classify your own (input, label) pairs: task=dataset task.data._target_=your.Dataset
_target_: tasks.classification.Classification
data:
  _target_: ???
workers: 0
eval_batch_size: 256
