"""Decoding of image files. The size in a file's header is validated before any pixel is decoded.

Pillow reads the header of the common formats, and decodes them unless OpenCV's decoder is faster or keeps 16-bit color.
TIFF and the other scientific formats, which both misread, go to OpenImageIO. Both are imported on first use.
"""

import io
import os
import stat
import sys
import tempfile
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

import cv2
import numpy as np

from runtime.core.atomic import PathLike
from runtime.core.frame import MAX_PIXELS, validate_image_size
from runtime.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

ORIENTATION_TAG = 0x0112
# Pillow loads its remaining plugins only if none of the first five formats matches.
COMMON_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "AVIF", "JPEG2000")
OPENIMAGEIO_SUFFIXES = {
    "tiff": (".tif", ".tiff"),
    "openexr": (".exr",),
    "pnm": (".pnm", ".pfm"),
}
JPEG_END_MARKER = b"\xff\xd9"
PILLOW_ERRORS = (OSError, RuntimeError, SyntaxError, ValueError)
MAX_STREAM_BYTES = 4 * MAX_PIXELS
GRAY_BANDS = (("L",), ("I",), ("F",))


def read_image(path: PathLike, apply_exif_orientation: bool = True) -> np.ndarray:
    """Return the pixels of an image file: gray, BGR or BGRA, in the dtype that the file stores.

    Args:
        path: The file. Its content determines the format. Of a multi-page file, the first page is read.
        apply_exif_orientation: Rotate and flip the pixels as the orientation tag specifies.

    Raises:
        InputError: the file is missing, corrupt, not an image, or above `MAX_PIXELS`.
    """
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            is_regular = stat.S_ISREG(status.st_mode)
            if is_regular and not status.st_size:
                raise InputError(f"cannot read {path}: the file is empty")
            if is_regular:
                decoded = _decode_common_format(file, str(path), COMMON_FORMATS)
                pixels, orientation = decoded or _decode_with_openimageio(file, os.fspath(path))
            else:
                pixels, orientation = _decode_buffer(file.read(MAX_STREAM_BYTES), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return _apply_orientation(pixels, orientation) if apply_exif_orientation else pixels


def decode_image(data: bytes, name: str) -> np.ndarray:
    """Return the pixels of an image file in memory, ignoring its orientation tag. An `InputError` contains `name`."""
    return _decode_buffer(data, name)[0]


def convert_pil_image(image: "PIL.Image.Image", name: str) -> np.ndarray:
    """Return the pixels of a PIL image as `read_image` returns those of its file. An `InputError` contains `name`."""
    return _apply_orientation(*_load_pil_image(image, name))


def _decode_buffer(data: bytes, name: str) -> tuple[np.ndarray, int]:
    decoded = _decode_common_format(io.BytesIO(data), name, (*COMMON_FORMATS, "TIFF"))
    if decoded is None:
        raise InputError(f"cannot read {name}: it is corrupt or not an image")
    return decoded


def _decode_common_format(file: BinaryIO, name: str, formats: tuple[str, ...]) -> tuple[np.ndarray, int] | None:
    """Return the pixels and the orientation tag, or None if `file` has none of Pillow's `formats`."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(file, formats=formats)
        if not _prefers_opencv(image, file):
            return _load_pil_image(image, name)
        validate_image_size(image.width, image.height, name)
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        file.seek(0)
        pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    except UnidentifiedImageError:
        return None
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is above the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except (*PILLOW_ERRORS, cv2.error) as error:
        raise InputError(f"cannot read {name}: {_get_first_line(str(error))}") from error
    if pixels is None:
        raise InputError(f"cannot read {name}: it is truncated or corrupt")
    return pixels, orientation


def _prefers_opencv(image: "PIL.Image.Image", file: BinaryIO) -> bool:
    if image.format in ("JPEG", "MPO"):  # OpenCV 4.8 pads a truncated file, which Pillow rejects
        file.seek(-len(JPEG_END_MARKER), os.SEEK_END)
        return file.read() == JPEG_END_MARKER
    if image.format == "PNG":  # Pillow reduces 16-bit color to 8 bits
        return image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    return image.format in ("PPM", "BMP") and not image.has_transparency_data


def _load_pil_image(image: "PIL.Image.Image", name: str) -> tuple[np.ndarray, int]:
    validate_image_size(image.width, image.height, name)
    try:
        image.load()  # for a TIFF, this applies and removes the orientation tag
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
    except PILLOW_ERRORS as error:
        raise InputError(f"cannot read {name}: {error}") from error
    if image.getbands() in GRAY_BANDS and (image.mode != "L" or not image.has_transparency_data):
        return np.array(image), orientation
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return _convert_to_bgr(np.asarray(image if image.mode == mode else image.convert(mode))), orientation


def _decode_with_openimageio(file: BinaryIO, path: str) -> tuple[np.ndarray, int]:
    reader = _open_reader(file, path)
    try:
        header = reader.spec()
        validate_image_size(header.width, header.height, path)
        if header.depth != 1 or header.deep:
            raise InputError(f"cannot read {path}: it is a volume, not a two-dimensional image")
        orientation = header.get_int_attribute("Orientation", 1)
        pixels = reader.read_image(0, _count_visible_channels(header), header.format)
        reason = reader.geterror()
    finally:
        reader.close()
    if pixels is None or reason:
        raise InputError(f"cannot read {path}: it is corrupt ({_get_first_line(reason)})")
    return _convert_to_bgr(pixels), orientation


def _open_reader(file: BinaryIO, path: str) -> Any:
    """Return OpenImageIO's reader for the content of `file`, which is open at `path`."""
    oiio = _import_openimageio()
    is_utf8 = path.encode(errors="ignore").decode() == path  # its bindings accept no other name
    name = path if is_utf8 else f"/dev/fd/{file.fileno()}"
    valid_formats = (key for key in OPENIMAGEIO_SUFFIXES if oiio.ImageInput.create(key).valid_file(name))
    suffixes = OPENIMAGEIO_SUFFIXES.get(next(valid_formats, ""))
    if suffixes is None:
        raise InputError(f"cannot read {path}: it is corrupt or not an image of a supported format")
    configuration = oiio.ImageSpec()
    configuration["oiio:UnassociatedAlpha"] = 1
    with ExitStack() as stack:
        if not name.lower().endswith(suffixes):  # the suffix selects the reader
            name = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), f"image{suffixes[0]}")
            os.symlink(os.path.abspath(path), name)
        reader = oiio.ImageInput.open(name, configuration)
    if reader is None:
        raise InputError(f"cannot read {path}: it is corrupt ({_get_first_line(oiio.geterror())})")
    return reader


def _import_openimageio() -> ModuleType:
    is_first_import = "OpenImageIO" not in sys.modules
    import OpenImageIO

    if is_first_import:  # these settings are global, so an application that uses the library keeps its own
        OpenImageIO.attribute("threads", 1)  # its thread pool would not survive a fork
        OpenImageIO.attribute("try_all_readers", 0)  # some of them scan a corrupt file for minutes
    return OpenImageIO


def _count_visible_channels(header: Any) -> int:
    """Return the number of leading channels that are gray or RGB, and alpha. Further spectral bands are ignored."""
    if header.alpha_channel in (1, 3):
        return header.alpha_channel + 1
    return 3 if header.nchannels >= 3 else 1


def _convert_to_bgr(pixels: np.ndarray) -> np.ndarray:
    """Convert (H, W, C) gray, gray with alpha, RGB or RGBA to gray, BGR or BGRA."""
    channel_count = pixels.shape[2]
    if channel_count == 1:
        return pixels[..., 0]
    if channel_count > 2 and pixels.size and pixels.dtype in (np.uint8, np.uint16, np.float32):
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if channel_count == 3 else cv2.COLOR_RGBA2BGRA)
    return pixels.take([0, 0, 0, 1] if channel_count == 2 else [2, 1, 0, 3][:channel_count], axis=2)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` as displayed under an EXIF orientation from 1 to 8. Any other value leaves them as stored."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _get_first_line(message: str) -> str:
    return message.strip().partition("\n")[0]
