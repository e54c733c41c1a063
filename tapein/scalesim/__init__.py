"""SCALE-Sim's configs, topologies and reports, on tapein's matrix model. See docs/scalesim.md."""
