"""Views of a run for kernel authors: the profile, the trace, the report and what-if."""
