import os
import signal
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pycolmap
import pytest

from runtime import Camera, InputError
from runtime.cli import main
from runtime.colmap import create_database
from tests.helpers.commands import assert_one_line_error, run_command, start_command, write_images
from tests.helpers.images import get_matcher, load_scenes, load_small_pair, rotate_image


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left, right = load_small_pair()
    write_images("images", {"=1+1.png": left, "db/<b> é.PNG": right, "z.png": left[::-1]})


def run_colmap(*arguments, directory="images"):
    return main(["colmap", directory, "--out", "out.db", "--backend", "cpu", *map(str, arguments)])


def read_verified_pairs():
    with pycolmap.Database.open("out.db") as database:
        names = {image.image_id: image.name for image in database.read_all_images()}
        pair_ids, _ = database.read_two_view_geometries()
    return {tuple(sorted(map(names.get, pycolmap.pair_id_to_image_pair(pair_id)))) for pair_id in pair_ids}


def test_keypoints_gain_half_a_pixel_once_and_a_database_is_never_replaced(matcher):
    expected = matcher.extract("images/=1+1.png").keypoints + 0.5
    for output_path in "1.db", "2.db":
        assert create_database(matcher, "images", output_path, overlap=1).image_count == 3
        with pycolmap.Database.open(output_path) as database:
            keypoints = database.read_keypoints(database.read_image_with_name("=1+1.png").image_id)
        np.testing.assert_array_equal(keypoints[:, :2], expected)
    with pytest.raises(InputError, match="already exists"):
        create_database(matcher, "images", output_path)


def test_mapper_reconstructs_a_rendered_scene(photo):
    """A camera passes three textured planes at different depths and angles."""
    intrinsics = np.array([[480, 0, 200], [0, 480, 150], [0, 0, 1.0]])
    texture = cv2.GaussianBlur(photo, (0, 0), 1.2)
    planes = [
        (texture, [-4, -3, 7], [8, 0, 0]),
        (texture[:, ::-1], [-1.8, -0.9, 4], [1.6, 0, 1]),
        (texture[::-1], [0.3, -0.3, 4.5], [1.5, 0, -0.8]),
    ]
    for index, camera_x in enumerate(np.linspace(-1, 1, 6)):
        view = np.zeros((300, 400), np.uint8)
        rotation = cv2.Rodrigues(np.array([0.02 * index, camera_x / 6, 0]))[0]
        for plane_texture, origin, top_edge in planes:
            x_axis = np.divide(top_edge, 640)
            y_axis = [0, np.linalg.norm(x_axis), 0]
            homography = intrinsics @ rotation @ np.c_[x_axis, y_axis, np.subtract(origin, [camera_x, 0, 0])]
            cv2.warpPerspective(plane_texture, homography, (400, 300), view, borderMode=cv2.BORDER_TRANSPARENT)
        write_images("views", {f"{index}.png": view})
    assert run_colmap("--single-camera", "-k", 600, directory="views") == 0
    [scene] = pycolmap.incremental_mapping("out.db", "views", ".", {"random_seed": 0, "num_threads": 1}).values()
    assert scene.num_reg_images() == 6 and scene.compute_mean_reprojection_error() < 1


def test_overlay_verifies_no_pair_of_unrelated_images():
    for index, scene in enumerate(load_scenes()[:5]):
        scene[:40, :420] = 0
        cv2.putText(scene, f"2026-03-14 09:26:0{index} CAM 01", (12, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
        write_images("scenes", {f"{index}.png": scene})
    assert len(get_matcher().match("scenes/0.png", "scenes/1.png")) > 50
    assert run_colmap(directory="scenes") == 0 and not read_verified_pairs()


def test_retrieval_finds_each_images_other_view():
    for index, scene in enumerate(load_scenes((320, 240))[:4]):
        write_images("scenes", {f"a{index}.png": scene, f"b{index}.png": rotate_image(scene, 20, 1.1)[0]})
    assert run_colmap("--retrieval", 1, "-k", 300, directory="scenes") == 0
    assert read_verified_pairs() == {(f"a{index}.png", f"b{index}.png") for index in range(4)}


def test_listed_pairs_are_matched_and_a_self_pair_is_reported(capsys):
    Path("pairs.txt").write_text('z.png z.png\n"db/<b> é.PNG" =1+1.png', encoding="utf-8")
    assert run_colmap("--pairs", "pairs.txt") == 0
    assert read_verified_pairs() == {("=1+1.png", "db/<b> é.PNG")}
    assert "skipped the pair of z.png with itself" in capsys.readouterr().err


def test_mask_applies_to_every_image():
    write_images(".", {"mask.png": np.uint8(np.indices((151, 223))[1] >= 100)})
    run_colmap("--mask", "mask.png")
    with pycolmap.Database.open("out.db") as database:
        assert all(database.read_keypoints(image.image_id)[:, 0].min() >= 100 for image in database.read_all_images())


@pytest.mark.parametrize(
    ("model", "distortion", "expected_name"),
    [
        ("pinhole", [], "PINHOLE"),
        ("pinhole", [-0.2, 0.05, 0.001, 0.002], "OPENCV"),
        ("pinhole", [-0.2, 0.05, 0.001, 0.002, 0.01], "FULL_OPENCV"),
        ("fisheye", [-0.02, 0.01, 0.003, 0.001], "OPENCV_FISHEYE"),
    ],
)
def test_calibrated_camera_projects_as_the_given_one(model, distortion, expected_name):
    distortion_arguments = ["--distortion", *distortion] if distortion else []
    assert run_colmap("--camera-model", model, "--intrinsics", 200, 210, 111, 75, *distortion_arguments) == 0
    with pycolmap.Database.open("out.db") as database:
        [actual] = database.read_all_cameras()
    assert actual.model.name == expected_name and actual.has_prior_focal_length
    points = np.array([[0.4, -0.3, 1], [-0.5, 0.1, 2]])
    expected = Camera([[200, 0, 111], [0, 210, 75], [0, 0, 1]], distortion or None, model).project_points(points)
    np.testing.assert_allclose(actual.img_from_cam(points), expected + 0.5, atol=1e-3)


def test_fisheye_without_intrinsics_is_left_to_the_mapper():
    run_colmap("--camera-model", "fisheye", "--single-camera")
    with pycolmap.Database.open("out.db") as database:
        [camera] = database.read_all_cameras()
    assert camera.model.name == "OPENCV_FISHEYE" and not camera.has_prior_focal_length


def test_keypoints_of_rotated_files_lie_inside_their_cameras(capsys):
    image = PIL.Image.fromarray(load_small_pair()[0])
    image.getexif()[PIL.Image.ExifTags.Base.Orientation] = 6
    for name in "a.jpg", "a.tif", "a.avif":
        image.save(f"images/{name}", exif=image.getexif())
    status = run_colmap("--sequential", 1)
    with pycolmap.Database.open("out.db") as database:
        images = database.read_all_images()
        for image in images:
            camera = database.read_camera(image.camera_id)
            assert 200 < database.read_keypoints(image.image_id)[:, 0].max() < camera.width
    is_avif_skipped = "skipped a.avif" in capsys.readouterr().err  # it depends on COLMAP's build
    assert (len(images), status) == ((5, 1) if is_avif_skipped else (6, 0))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["--distortion", "0.1"], "requires --intrinsics"), (["--single-camera"], "small.png is 223x99")],
)
def test_invalid_camera_options_are_rejected(capsys, arguments, expected_message):
    write_images("images", {"small.png": load_small_pair()[0][:99]})
    assert run_colmap(*arguments) == 2 and expected_message in capsys.readouterr().err
    assert os.listdir() == ["images"]


def test_full_disk_leaves_no_database():
    result = run_command("colmap", "images", "--out", "out.db", max_file_bytes=100_000)
    assert_one_line_error(result, "cannot write out.db")
    assert os.listdir() == ["images"]


def test_sigterm_ends_the_command_quietly():
    os.mkfifo("pairs.txt")
    process = start_command("colmap", "images", "--out", "out.db", "--pairs", "pairs.txt")
    with open("pairs.txt", "w"):  # returns once the command waits for the list
        process.terminate()
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr) == (128 + signal.SIGTERM, "")
