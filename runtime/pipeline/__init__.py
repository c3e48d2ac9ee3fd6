"""The stages that are the same on every backend."""
