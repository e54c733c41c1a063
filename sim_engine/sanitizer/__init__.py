"""Analyses of the log that find faults in kernels, whatever their timing happened to be."""
