"""Filter coefficients and limits that every implementation of the extraction stages shares."""

import math

# Conversion to gray. `runtime.images.intensity` defines the estimate of the intensity range.
SAMPLE_GRID_SIDE = 64
TAIL_DIVISOR = 10  # the spread of a sample lies between its 10th and 90th percentiles
FENCE_SPREADS = 2  # values further than this many spreads beyond those percentiles are outliers
NOISE_SPREAD_RATIO = 4  # white noise has a spread of about 2.3 mean differences between adjacent pixels
NOISE_RANGE_RATIO = 512  # maps the mean difference of noise to half a gray level
BACKGROUND_GRAY = 128  # behind transparent pixels; both black and white artwork keep their contrast on it

# Pyramid: the separable low-pass filter that precedes each subsampling by 2.
PYRAMID_KERNEL = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)

# Corner response: separable smoothing, a central difference, then a separable Gaussian window over the products.
SMOOTHING_KERNEL = (1 / 4, 2 / 4, 1 / 4)
DIFFERENCE_KERNEL = (-0.5, 0.0, 0.5)
WINDOW_SIGMA_PX = 1.3
_WINDOW_WEIGHTS = [math.exp(-(offset**2) / (2 * WINDOW_SIGMA_PX**2)) for offset in range(-2, 3)]
WINDOW_KERNEL = tuple(weight / sum(_WINDOW_WEIGHTS) for weight in _WINDOW_WEIGHTS)
CORNER_FILTER_RADIUS_PX = 4  # the radius of the three filters combined

# Softmax-NMS: exp(MAX_LOGIT), summed over a window of 15 x 15 x 16, is finite in FP32.
MAX_LOGIT = 80.0

# Voting: the separable blur of the accumulated votes.
VOTE_BLUR_KERNEL = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)

# Spreading divides each score by this power of the highest score in its cell.
CELL_NORMALIZATION_EXPONENT = 0.875

# Rejection of sensor noise, which `train.ops.noise` defines. Contrast is in the intensity units of the pyramid.
NOISE_LEVEL = 2  # the pyramid level on which contrast is measured. Every pyramid has it
NOISE_SAMPLE_STRIDE = 3  # between the samples of the statistics, in pixels of that level
NOISE_FLAT_CONTRAST = 0.1  # samples up to this contrast are left out
NOISE_LOG_EPSILON = 0.02  # is added to each sample of a geometric mean
NOISE_MIN_SAMPLE_COUNT = 32
NOISE_MAX_CONTRAST_RATIO = 3.7  # in noise, the mean contrast is below this x the mean detail
NOISE_MAX_CONTRAST = 10.0  # and below this
NOISE_CONTRAST_FACTOR = 2.25  # a keypoint in such a frame needs this x the mean contrast

# The polar descriptor network.
POLAR_SECTOR_COUNT = 8
POLAR_MAX_OFFSET = 2.0  # times the keypoint's scale. With the sub-pixel fit, a point stays within the selection border
BATCH_NORM_EPSILON = 1e-5

# Matching
MIN_DESCRIPTOR_NORM = 1e-15  # a descriptor whose norm is not between this and its reciprocal counts as zero
NO_SIMILARITY = -2.0  # below every cosine
DISTANCE_EPSILON = 1e-5  # the lower bound of 1 - cosine in a distance ratio
AFFINE_DAMPING = 2e-3  # added to the variance of the seeds' positions, in squared seed radii
MIN_TOTAL_WEIGHT = 1e-4  # the lower bound of the divisor of the seeds' weighted means
MIN_DETERMINANT = 1e-6  # and of the determinant of their covariance
MAX_ZOOM = 6.0  # the refinement clips the scale change between the frames to [1 / MAX_ZOOM, MAX_ZOOM]
MAX_BLUR_RADIUS_PX = 5  # the refinement's Gaussian filter ends at min(floor(3 sigma), this)
MAX_REFINEMENT_PATCH_SIZE = 15  # samples per side
GAIN_DAMPING = 1e-6  # added to the Hessian of a refinement patch's gain and bias, which is singular on a flat patch
PATCH_VARIANCE_EPSILON = 1e-2  # added to the variance of a refinement patch, in squared gray levels
