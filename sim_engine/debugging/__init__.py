"""Replaying a log again to look inside it: intermediate values, and where rounding error arises."""
