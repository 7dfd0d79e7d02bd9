"""The built-in models. Arguments such as `num_classes` come from the task."""
