"""Training examples, generated on demand."""
