import os
import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import skimage.data
import tifffile

from runtime import InputError
from runtime.images import read_image, to_grey

RGB = cv2.resize(skimage.data.coffee(), (96, 64), interpolation=cv2.INTER_AREA)
BGR = RGB[..., ::-1]


def assert_close(actual, expected):
    """Allow for lossy compression."""
    assert actual.shape == expected.shape and np.abs(actual.astype(int) - expected).mean() < 8


@pytest.mark.parametrize(
    "name", ["a.JPG", "a.jfif", "é b.png", "a.TIFF", "a.ppm", "a.bmp", "a.webp", "a.avif", "a.jp2", "a?b=1.png"]
)
def test_formats_are_read_as_bgr(tmp_path, name):
    PIL.Image.fromarray(RGB).save(tmp_path / name)
    assert_close(read_image(tmp_path / name), BGR)


@pytest.mark.parametrize("name", ["wrong.jpg", "no_suffix", os.fsdecode(b"latin-1 \xe9.png")])
def test_content_determines_the_format(tmp_path, name):
    PIL.Image.fromarray(RGB).save(tmp_path / name, "PNG")
    np.testing.assert_array_equal(read_image(tmp_path / name), BGR)


def test_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, cv2.imencode(".png", BGR)[1])
    os.close(writer)
    np.testing.assert_array_equal(read_image(f"/dev/fd/{reader}"), BGR)
    os.close(reader)


@pytest.mark.parametrize("suffix", [".png", ".ppm"])
def test_sixteen_bit_color_keeps_its_values(tmp_path, suffix):
    expected = BGR.astype(np.uint16) * 13
    cv2.imwrite(str(tmp_path / f"a{suffix}"), expected)
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}"), expected, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"tile": (32, 32), "compression": "zlib"}, {"byteorder": ">"}])
def test_planar_tiff_keeps_its_values(tmp_path, dtype, options):
    planes = RGB.astype(dtype).transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), BGR.astype(dtype), strict=True)


def test_fourth_spectral_band_is_not_alpha(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([RGB, RGB[..., 0]]), photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), BGR)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_gives_the_same_pixels_by_path_and_by_pil(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    image = PIL.Image.fromarray(RGB)
    image.getexif()[PIL.Image.ExifTags.Base.Orientation] = orientation
    image.save(path, exif=image.getexif().tobytes(), **({"speed": 10} if suffix == ".avif" else {}))
    assert_close(read_image(path), np.asarray(PIL.ImageOps.exif_transpose(image))[..., ::-1])
    assert_close(read_image(path, apply_exif_orientation=False), BGR)
    with PIL.Image.open(path) as opened_image:
        np.testing.assert_allclose(to_grey(opened_image), to_grey(path), atol=1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.tif", "RGBA"), ("a.webp", "RGBA"), ("a.avif", "RGBA")],
)
def test_transparency_is_kept_and_not_premultiplied(tmp_path, name, mode):
    alpha = np.repeat(np.uint8([0, 128, 255]), 32)[None].repeat(64, 0)
    image = PIL.Image.fromarray(np.dstack([RGB, alpha]))
    image = image.quantize() if mode == "P" else image.convert(mode)
    image.save(tmp_path / name)
    expected = to_grey(np.dstack([BGR, alpha]))
    assert_close(to_grey(tmp_path / name), expected)
    assert_close(to_grey(image), expected)


@pytest.mark.parametrize(
    ("content", "expected_message"), [(None, "No such"), (b"", "empty"), (b"text", "not an image")]
)
def test_invalid_file_is_named(tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.png.*{expected_message}"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.bmp", "a.ppm", "a.webp", "a.avif"])
@pytest.mark.parametrize("fraction", [0.01, 0.7])
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    PIL.Image.fromarray(RGB).save(tmp_path / name)
    os.truncate(tmp_path / name, int((tmp_path / name).stat().st_size * fraction))
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name)


@pytest.mark.parametrize("side", [10_500, 14_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_header_is_rejected_before_decoding(tmp_path, side):
    """Neither file has the pixels that it declares, so decoding would report corruption instead."""
    png = bytearray(cv2.imencode(".png", BGR)[1])
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    for name, content in ("a.png", png), ("a.pgm", f"P5 {side} {side} 255 ".encode()):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match="limit of 100 megapixels"):
            read_image(tmp_path / name)


@pytest.mark.parametrize("signature", [b"", b"\x89PNG\r\n\x1a\n", b"II*\0"])
def test_huge_file_that_is_no_image_is_rejected_by_its_header(tmp_path, signature):
    (tmp_path / "a.png").write_bytes(signature)
    os.truncate(tmp_path / "a.png", 1 << 38)  # sparse, and too large to load
    with pytest.raises(InputError, match="corrupt"):
        read_image(tmp_path / "a.png")
    (tmp_path / "a.png").unlink()
