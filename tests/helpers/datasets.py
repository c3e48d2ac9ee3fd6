"""Small datasets in each published layout, generated from the sample photos. Each writer returns its directory."""

import cv2
import numpy as np

from tests.helpers.images import load_stereo_pair, rotate_image


def write_photos(directory):
    directory.mkdir()
    left, right = load_stereo_pair((370, 250))
    for index, gray in enumerate([left, right, left[::-1], right[::-1]]):
        cv2.imwrite(str(directory / f"{index}.png"), gray)
    return directory


def write_sequence(directory):
    sequence_directory = directory / "v_bike"
    sequence_directory.mkdir(parents=True)
    reference = load_stereo_pair((370, 250))[0]
    cv2.imwrite(str(sequence_directory / "1.pgm"), reference)
    for index, degrees, scale in (2, 8, 1.1), (3, -6, 0.9):
        image, homography = rotate_image(reference, degrees, scale)
        cv2.imwrite(str(sequence_directory / f"{index}.pgm"), image)
        np.savetxt(sequence_directory / f"H_1_{index}", homography)
    return directory


def write_registered(directory):
    directory.mkdir()
    for index, gray in enumerate(load_stereo_pair((370, 250))):
        cv2.imwrite(str(directory / f"{index}_a.png"), gray)
        cv2.imwrite(str(directory / f"{index}_B.jpg"), np.sqrt(gray * 255.0).astype(np.uint8))
    return directory


def write_posed(directory):
    directory.mkdir()
    for name, gray in zip(("left.png", "right.png"), load_stereo_pair((741, 500)), strict=True):
        cv2.imwrite(str(directory / name), gray)
    intrinsics = [[995, 0, center_x, 0, 995, 255, 0, 0, 1] for center_x in (311, 342)]
    T_0to1 = np.eye(4)
    T_0to1[0, 3] = -0.193
    numbers = np.concatenate([np.ravel(intrinsics), T_0to1.ravel()])
    (directory / "pairs.txt").write_text(" ".join(["left.png right.png 0 0", *map(str, numbers)]))
    return directory


def write_brown(directory):
    """Write 128 points with two patches each."""
    directory.mkdir()
    photo = load_stereo_pair((741, 500))[0]
    origins = np.random.default_rng(0).integers(0, 430, (128, 2))
    patches = [photo[y + shift : y + shift + 64, x : x + 64] for x, y in origins for shift in (0, 1)]
    mosaic = np.reshape(patches, (16, 16, 64, 64)).swapaxes(1, 2).reshape(1024, 1024)
    cv2.imwrite(str(directory / "patches0000.bmp"), mosaic)
    (directory / "info.txt").write_text("".join(f"{index // 2} 0\n" for index in range(256)))
    pairs = [(index, (index + step) % 256) for index in range(0, 256, 2) for step in (1, 3)]
    lines = [f"{index0} {index0 // 2} 0 {index1} {index1 // 2} 0 0\n" for index0, index1 in pairs]
    (directory / "m50_256_256_0.txt").write_text("".join(lines))
    return directory
