"""A program written for ORB, with the two lines that construct the detector and the matcher changed.

python examples/replace_orb.py A B matches.png
"""

import sys

import cv2

import runtime.opencv

detector = runtime.opencv.Detector()  # was cv2.ORB_create()
matcher = runtime.opencv.DescriptorMatcher()  # was cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)

image0 = cv2.imread(sys.argv[1])
image1 = cv2.imread(sys.argv[2])
assert image0 is not None and image1 is not None
keypoints0, descriptors0 = detector.detectAndCompute(image0, None)
keypoints1, descriptors1 = detector.detectAndCompute(image1, None)
matches = sorted(matcher.match(descriptors0, descriptors1), key=lambda match: match.distance)
cv2.imwrite(sys.argv[3], cv2.drawMatches(image0, keypoints0, image1, keypoints1, matches[:100], image0.copy()))
print(f"{len(matches)} matches")
