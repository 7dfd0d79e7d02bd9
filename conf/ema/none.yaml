# Raw weights only.
