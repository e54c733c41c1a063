"""Finding work that a kernel need not do."""
