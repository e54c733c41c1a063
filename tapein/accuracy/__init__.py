"""Comparing the simulator with tables of measurements, and fitting a chip to them."""
