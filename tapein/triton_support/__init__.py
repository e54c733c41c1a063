"""Running code that was written for Triton and a GPU. `adr/taking-over-launches.md` explains how."""
