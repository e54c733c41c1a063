"""Tile programs, the op log and its replay. This package knows no chip and no kernel syntax."""
