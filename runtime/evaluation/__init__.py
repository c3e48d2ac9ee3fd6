"""Measurements of accuracy, latency and parity, for rfmatch's models and for the baselines."""
