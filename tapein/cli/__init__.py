"""The `tapein` command."""
