"""Local maxima of score maps, and the selection of the best ones. `train.ops.selection` is the reference."""
