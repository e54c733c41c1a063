"""Chip files, and a timing model for each part of a chip. This package knows no values."""
