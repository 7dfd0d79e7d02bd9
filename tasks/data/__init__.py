"""Where the tasks' data comes from: files, built-in sets and environments."""
