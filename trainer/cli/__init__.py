"""The command line: launching through Hydra, and one module for each command."""
