"""Data types and pure functions that every other layer uses."""
