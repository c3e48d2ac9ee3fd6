"""The matching policy, which chains the search, the consensus and the refinement.

`train/reference_matching.py` defines it. The steps that run a network are the caller's, so a match is a sequence of
calls on one `workspace`:

    stage = start_matching(...)
    if stage == STAGE_TILT:      get_tilt_keypoints, describe them per `get_tilt_transforms`, stage = retry_tilted(...)
    if stage == STAGE_VERIFY:    get_verifier_pairs, run the verifier on them, apply_verifier(...)
    match_count = finish_matching(...)
"""
