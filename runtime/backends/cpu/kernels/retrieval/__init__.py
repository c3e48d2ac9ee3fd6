"""Image retrieval for the keyframe index: a global descriptor per keyframe, and a two-stage search over them.

Stage 1 is the binarized aggregated selective match kernel (ASMK*, Tolias et al. 2013). Its vocabulary contains every
centroid at 8 cyclic shifts, so a rotation of the image changes a word's shift and leaves its residual unchanged, and
one pass scores all 8 rotations. Stage 2 re-ranks a shortlist by the spatial consistency of Hamming-distance matches.
"""
