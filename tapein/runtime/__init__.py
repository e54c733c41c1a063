"""Devices, tensors, kernels, benches and their results."""
