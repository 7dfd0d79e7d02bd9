"""One run. `lifecycle` tells it from claiming the folder to the report."""
