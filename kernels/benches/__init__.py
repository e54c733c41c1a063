"""A bench for each operator: seeded inputs, the launch, and a NumPy golden reference."""
