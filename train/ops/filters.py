"""Separable linear filters."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from train.ops.tensors import create_constant


def pad_image(image: Tensor, radius: int, mode: str = "replicate") -> Tensor:
    """Extend each side of an image.

    Args:
        image: (..., H, W) floats.
        radius: The number of pixels to add on each side.
        mode: "replicate" repeats the edge pixels, and "constant" adds zeros.

    Returns:
        (..., H + 2 `radius`, W + 2 `radius`).
    """
    padded = F.pad(image.reshape(-1, 1, *image.shape[-2:]), [radius] * 4, mode)
    return padded.reshape(*image.shape[:-2], *padded.shape[-2:])


def correlate_separable(
    image: Tensor, kernel_x: Sequence[float] | Tensor, kernel_y: Sequence[float] | Tensor, stride: int = 1
) -> Tensor:
    """Correlate an image with a separable kernel, without padding.

    Args:
        image: (..., H, W) floats.
        kernel_x: The coefficients along x.
        kernel_y: The coefficients along y.
        stride: The subsampling factor of the result.

    Returns:
        (..., h, w): the values at the positions where the kernel is entirely inside the image.
    """
    weights_x = create_constant(kernel_x, image)
    weights_y = create_constant(kernel_y, image)
    planes = image.reshape(-1, 1, *image.shape[-2:])
    planes = F.conv2d(planes, weights_y.reshape(1, 1, -1, 1), stride=(stride, 1))
    planes = F.conv2d(planes, weights_x.reshape(1, 1, 1, -1), stride=(1, stride))
    return planes.reshape(*image.shape[:-2], *planes.shape[-2:])


def blur_image(image: Tensor, kernel: Sequence[float] | Tensor, mode: str = "replicate", stride: int = 1) -> Tensor:
    """Filter an image with one kernel along both axes.

    Args:
        image: (..., H, W) floats.
        kernel: An odd number of coefficients.
        mode: The border mode, as in `pad_image`.
        stride: The subsampling factor. Pixel i of the result is centered on pixel i x `stride` of `image`.

    Returns:
        (..., ceil(H / `stride`), ceil(W / `stride`)).
    """
    return correlate_separable(pad_image(image, len(kernel) // 2, mode), kernel, kernel, stride)
