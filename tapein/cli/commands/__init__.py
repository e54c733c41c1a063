"""Each module here adds commands through its `COMMANDS`, a dict of functions by name.

All of them load for `tapein --help`, so they import what is heavy inside their functions.
"""
