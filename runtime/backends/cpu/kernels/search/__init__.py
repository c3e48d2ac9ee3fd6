"""Nearest-neighbor search by int8 matrix multiplication. The cosine of each winner is recomputed in float32."""
