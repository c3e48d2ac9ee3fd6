"""The loss functions. Descriptors have unit length, and row i of `descriptors0` matches row i of `descriptors1`."""

import torch
from torch import Tensor
from torch.nn import functional as F

SCORE_TARGET_SIGMA_PX = 0.5
MIN_GAUSSIAN_LOGIT = -20.0  # avoids subnormal products, which are slow on a CPU
LOG_SCALE_SIGMA = 0.18  # of the likelihood of a scale ratio
SCALE_OUTLIER_LIKELIHOOD = 0.02
BACKGROUND_PEAK_DENSITY = 2e-4  # per pixel


def compute_distance(similarity: Tensor) -> Tensor:
    """Return the Euclidean distance between unit vectors whose cosine is `similarity`."""
    return (2 - 2 * similarity).clamp(min=1e-6).sqrt()


def compute_neighbor_mask(points: Tensor, radius: Tensor | float) -> Tensor:
    """Find the pairs of points that show nearly the same content, and so must not serve as negatives.

    Args:
        points: (N, 2) positions in pixels.
        radius: A distance in pixels, or (N,) distances.

    Returns:
        (N, N) bool, True where two different points are closer than `radius`.
    """
    x, y = points.T.contiguous()
    is_near = (x[:, None] - x).square() + (y[:, None] - y).square() < radius**2
    return is_near.fill_diagonal_(False)


def info_nce_loss(descriptors0: Tensor, descriptors1: Tensor, ignored: Tensor, inverse_temperature: float) -> Tensor:
    """Compute the cross-entropy of retrieving the true match, in both directions.

    Args:
        descriptors0: (N, D).
        descriptors1: (N, D).
        ignored: (N, N) bool, True for the pairs that are no negatives.
        inverse_temperature: The factor from cosines to logits.

    Returns:
        (N,) losses.
    """
    logits = (inverse_temperature * descriptors0 @ descriptors1.T).float()
    weights = (logits - inverse_temperature).exp().masked_fill(ignored, 0)
    log_sums = (weights.sum(0).log() + weights.sum(1).log()) / 2
    return log_sums + inverse_temperature - logits.diagonal()


def offset_loss(offsets0: Tensor, offsets1: Tensor, residuals: Tensor, jacobians: Tensor) -> Tensor:
    """Compute a robust distance between corresponding keypoints after each has moved by its offset.

    Args:
        offsets0: (N, 2) in view 0.
        offsets1: (N, 2) in view 1.
        residuals: (N, 2) warped keypoints of view 0 minus the keypoints of view 1.
        jacobians: (N, 2, 2) of the warp from view 0 to view 1.

    Returns:
        The mean of log(1 + distance).
    """
    errors = residuals + (jacobians * offsets0[:, None]).sum(2) - offsets1
    return (errors.square().sum(1) + 0.01).sqrt().log1p().mean()


def hardest_negative_loss(descriptors0: Tensor, descriptors1: Tensor, ignored: Tensor, margin: float = 1.0) -> Tensor:
    """Compute RF-Net's description loss: a hinge against the nearest negative in either direction.

    Args:
        descriptors0: (N, D).
        descriptors1: (N, D).
        ignored: (N, N) bool, True for the pairs that are no negatives.
        margin: The required difference between the negative and the positive distance.

    Returns:
        (N,) losses.
    """
    similarity = descriptors0 @ descriptors1.T
    negatives = similarity.masked_fill(ignored, -1).fill_diagonal_(-1)
    hardest = torch.maximum(negatives.amax(0), negatives.amax(1))
    return (margin + compute_distance(similarity.diagonal()) - compute_distance(hardest)).relu()


def correlation_loss(descriptors: Tensor) -> Tensor:
    """Compute L2-Net's compactness term, which makes the dimensions uncorrelated and of equal variance.

    Args:
        descriptors: (N, D).

    Returns:
        D over the effective number of dimensions, minus 1.
    """
    second_moments = descriptors.T @ descriptors / len(descriptors)
    return descriptors.shape[1] * second_moments.square().sum() - 1


def patch_loss(descriptors0: Tensor, descriptors1: Tensor) -> Tensor:
    """Return RF-Net's patch loss: the (N,) distances between (N, D) `descriptors0` and `descriptors1`."""
    return compute_distance((descriptors0 * descriptors1).sum(1))


def score_loss(scores: Tensor, peaks: Tensor, amplitudes: Tensor, is_visible: Tensor) -> Tensor:
    """Compute RF-Net's score loss: the squared error against a map with a Gaussian on each peak.

    Args:
        scores: (B, H, W) predicted scores.
        peaks: (B, K, 2) centers (x, y) of the Gaussians.
        amplitudes: (B, K) heights of the Gaussians.
        is_visible: (B, H, W) bool, True on the pixels that count.

    Returns:
        The mean over those pixels.
    """

    def compute_profiles(centers: Tensor, length: int) -> Tensor:
        distances = torch.arange(length, device=scores.device) - centers[..., None]
        logits = -distances.square() / (2 * SCORE_TARGET_SIGMA_PX**2)
        return logits.clamp(min=MIN_GAUSSIAN_LOGIT).exp()

    profiles_x = compute_profiles(peaks[..., 0], scores.shape[2]) * amplitudes[..., None]
    profiles_y = compute_profiles(peaks[..., 1], scores.shape[1])
    targets = (profiles_y.mT @ profiles_x).clamp(max=1)
    return compute_weighted_mean((scores - targets).square(), is_visible)


def orientation_loss(directions0: Tensor, directions1: Tensor, rotations: Tensor) -> Tensor:
    """Compute 1 minus the dot product of corresponding directions, after the known rotation.

    Args:
        directions0: (..., 2) vectors of at most unit length, in view 0.
        directions1: (..., 2) in view 1.
        rotations: (...) radians from view 0 to view 1.

    Returns:
        (...) losses in [0, 2].
    """
    x0, y0 = directions0.unbind(-1)
    x1, y1 = directions1.unbind(-1)
    return 1 - rotations.cos() * (x0 * x1 + y0 * y1) - rotations.sin() * (x0 * y1 - y0 * x1)


def scale_loss(probabilities0: Tensor, probabilities1: Tensor, log_scales: Tensor, log_zooms: Tensor) -> Tensor:
    """Compute the negative log-likelihood that the scales of corresponding keypoints differ by the known zoom.

    A regression on the mean scale is minimized by a constant wherever the scale is ambiguous. This loss is not.

    Args:
        probabilities0: (..., N) distributions over N scales, in view 0.
        probabilities1: (..., N) in view 1.
        log_scales: (N,) natural logarithms of those scales.
        log_zooms: (...) natural logarithms of the zoom from view 0 to view 1.

    Returns:
        (...) losses.
    """
    errors = log_scales - log_scales[:, None] - log_zooms[..., None, None]
    likelihoods = (-errors.square() / (2 * LOG_SCALE_SIGMA**2)).exp()
    expectation = (probabilities0[..., :, None] * likelihoods * probabilities1[..., None, :]).sum((-2, -1))
    return -(expectation + SCALE_OUTLIER_LIKELIHOOD).log()


def covariance_loss(standard_offsets: Tensor, warped_offsets: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    """Compute VGG-Det's covariance loss: transforming a patch must transform its predicted point equally.

    Args:
        standard_offsets: (N, 2) predictions on the standard patches.
        warped_offsets: (N, 2) predictions on the transformed patches.
        matrices: (N, 2, 2) linear parts of the transforms.
        shifts: (N, 2) translations of the transforms.

    Returns:
        The mean squared error, in squared pixels.
    """
    return (warped_offsets - (matrices * standard_offsets[:, None]).sum(2) - shifts).square().sum(1).mean()


def identity_loss(standard_offsets: Tensor) -> Tensor:
    """Return VGG-Det's identity loss: the mean squared length of the (N, 2) `standard_offsets`."""
    return standard_offsets.square().sum(1).mean()


def repeatability_loss(densities: Tensor, peak_densities: Tensor, is_valid: Tensor, is_visible: Tensor) -> Tensor:
    """Compute the negative log-likelihood of the other view's keypoints under a Poisson process.

    Args:
        densities: (B, H, W) expected keypoints per pixel.
        peak_densities: (B, K) values of `densities` at the warped keypoints of the other view.
        is_valid: (B, K) bool, True for the keypoints that count.
        is_visible: (B, H, W) bool, True on the pixels that the other view shows.

    Returns:
        The loss per keypoint.
    """
    log_likelihood = ((peak_densities + BACKGROUND_PEAK_DENSITY).log() * is_valid).sum()
    return ((densities * is_visible).sum() - log_likelihood) / is_valid.sum().clamp(min=1)


def cosine_margin_loss(cosines: Tensor, labels: Tensor, scale: float = 20.0, margin: float = 0.25) -> Tensor:
    """Compute AFD-Net's large-margin cosine loss.

    Args:
        cosines: (N, 2) cosines to the classes "no match" and "match".
        labels: (N,) class indices.
        scale: The factor from cosines to logits.
        margin: Subtracted from the cosine to the true class.

    Returns:
        The mean cross-entropy.
    """
    is_true_class = labels[:, None] == torch.arange(2, device=labels.device)
    return F.cross_entropy(scale * (cosines - margin * is_true_class), labels)


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of `values` under `weights` of the same shape, or 0 if all weights are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1)
