"""The command line: launching through Hydra, and one module for each command.

A command imports what it works with only after it has parsed its arguments, so --help is quick.
"""
