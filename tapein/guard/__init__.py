"""Guarding simulated time in CI: the pytest plugin with its baselines, and the difference of two results."""
