"""The training program. Nothing here is public but its command line and config keys."""
