"""Finds a planar object, such as a box or a sign, in a scene, and outlines it.

python examples/find_object.py OBJECT SCENE found.png
"""

import sys

import cv2
import numpy as np

import runtime

object_path, scene_path, output_path = sys.argv[1:]
matcher = runtime.Matcher("accurate")  # the object may be much smaller in the scene
features = matcher.extract(object_path)
fit = matcher.match(features, scene_path).homography()
if fit is None:
    sys.exit("the object is not in the scene")

corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]], float) * features.image_size - 0.5
outline = cv2.perspectiveTransform(corners, fit.matrix).round().astype(np.int32)
cv2.imwrite(output_path, cv2.polylines(np.asarray(cv2.imread(scene_path)), list(outline), True, (0, 255, 0), 3))
print(outline[0].tolist())
