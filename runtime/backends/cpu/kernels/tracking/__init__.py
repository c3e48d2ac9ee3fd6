"""The tracker's policy. For each frame, the caller extracts features and calls these in order:

1. `select_queries` writes the features of some tracks, which the caller matches with the frame's.
2. `update_tracks` predicts every track from those matches, aligns its template with the frame, ends the tracks that
   have been missed for too long, and starts new ones on keypoints in the uncovered parts of the image.

A track keeps the template of its first frame for as long as that fits, so its errors do not accumulate. Constants
whose names end in _PX are in pixels of the downscaled frame.
"""
