"""Reading, listing and converting images on the host."""

from runtime.images.conversion import downscale_image, to_grey, to_uint8
from runtime.images.listing import list_images
from runtime.images.loading import Image
from runtime.images.reading import read_image

__all__ = ["Image", "downscale_image", "list_images", "read_image", "to_grey", "to_uint8"]
