"""Schedules over the `stage` axis, and the loop that runs them."""
