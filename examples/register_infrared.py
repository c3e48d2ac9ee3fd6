"""Registers an infrared image to a visible one, and overlays them: the infrared in red, the visible in cyan.

python examples/register_infrared.py VISIBLE INFRARED overlay.png
"""

import sys

import cv2

import runtime
from runtime.images import to_grey

visible, infrared = map(to_grey, sys.argv[1:3])
fit = runtime.Matcher("spectral", upright=True).match(infrared, visible).homography()
if fit is None:
    sys.exit("the two images could not be registered")

aligned = cv2.warpPerspective(infrared, fit.matrix, visible.shape[::-1])
cv2.imwrite(sys.argv[3], cv2.merge([visible, visible, aligned]))
print(f"{fit.inliers.sum()} inliers")
