"""Checking a kernel that cannot be trusted. `adr/auditing-by-replay.md` gives the reasons for the design."""
