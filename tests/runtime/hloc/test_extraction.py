import os
import shutil
import stat
from pathlib import Path

import h5py
import numpy as np
import pytest

from runtime import InputError
from runtime.cli import main
from runtime.hloc import extract_directory, read_features
from tests.helpers.commands import assert_one_line_error, run_command, write_images
from tests.helpers.images import assert_same_features, get_matcher, load_small_pair


def extract(*arguments, directory="images"):
    return main(["extract", directory, "--out", "f.h5", "--backend", "cpu", *arguments])


def count_extracted_images(matcher, directory="images"):
    totals = []
    extract_directory(matcher, directory, "f.h5", progress=lambda items, _, total: totals.append(total) or items)
    return sum(totals)


def test_file_has_hlocs_layout(matcher):
    assert extract() == 0
    expected = matcher.extract(load_small_pair()[1])
    assert_same_features(read_features("f.h5", "db/b.png"), expected)
    with h5py.File("f.h5") as file:
        group = file["db/b.png"]
        assert group["descriptors"].shape == (128, len(expected)) and group["image_size"][()].tolist() == [223, 151]
        assert group["keypoints"].attrs["uncertainty"] == 1
    with pytest.raises(InputError, match="no features of an image 'db'"):
        read_features("f.h5", "db")


def test_uncertainty_is_the_downscale_factor():
    extract("--max-side", "100")
    with h5py.File("f.h5") as file:
        assert file["a.png/keypoints"].attrs["uncertainty"] == pytest.approx(2.23)


@pytest.mark.parametrize("include_frame", [False, True])
def test_image_is_stored_only_on_request(include_frame):
    extract("--model", "accurate", *["--include-frame"] * include_frame)
    with h5py.File("f.h5") as file:
        assert ("frame" in file["a.png"]) == include_frame
    assert (read_features("f.h5", "a.png").frame is not None) == include_frame


def test_mask_applies_to_every_image_and_is_a_setting(capsys):
    write_images(".", {"mask.png": np.uint8(np.indices((151, 223))[1] >= 100)})
    assert extract("--mask", "mask.png") == 0
    assert all(read_features("f.h5", name).keypoints[:, 0].min() > 99 for name in ("a.png", "z.png"))
    assert extract() == 2 and "written with mask" in capsys.readouterr().err


def test_interrupted_run_resumes_and_only_changed_images_are_extracted_again(matcher, caplog):
    def interrupt_after_two(items, label, total):
        yield next(items)
        yield next(items)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extract_directory(matcher, "images", "f.h5", progress=interrupt_after_two)
    assert not os.path.exists("f.h5")
    assert count_extracted_images(matcher) == 1 and sorted(os.listdir()) == ["f.h5", "images"]
    assert_same_features(read_features("f.h5", "a.png"), matcher.extract("images/a.png"))

    os.chmod("f.h5", 0o600)
    write_images("images", {"z.png": load_small_pair()[1][:99]})
    assert count_extracted_images(matcher) == 1 and "z.png has changed" in caplog.text
    assert [read_features("f.h5", name).image_size[1] for name in ("a.png", "z.png")] == [151, 99]
    assert stat.S_IMODE(os.stat("f.h5").st_mode) == 0o600


def test_copied_directory_is_not_extracted_again(matcher):
    count_extracted_images(matcher)
    shutil.copytree("images", "copy", copy_function=shutil.copyfile)
    assert count_extracted_images(matcher, "copy") == 0


def test_same_name_from_another_directory_requires_overwrite(capsys):
    extract()
    write_images("query", {"a.png": load_small_pair()[1][:99]})
    before = Path("f.h5").read_bytes()
    assert extract(directory="query") == 2 and "different image named 'a.png'" in capsys.readouterr().err
    assert Path("f.h5").read_bytes() == before
    assert extract("--overwrite", directory="query") == 0
    assert read_features("f.h5", "a.png").image_size[1] == 99


def test_unreadable_images_and_names_are_reported_and_skipped(capsys):
    Path("images/corrupt.jpg").write_text("text")
    shutil.copy("images/a.png", os.fsdecode(b"images/\xe9.png"))
    assert extract() == 1
    stderr = capsys.readouterr().err
    assert "skipped corrupt.jpg" in stderr and "require UTF-8" in stderr and len(read_features("f.h5", "z.png"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["f.h5", "-k", "9"], "max_keypoints 1024, not 9"),
        (["f.h5", "--model", "accurate"], "model fast, not accurate"),
        (["foreign.h5"], "not written by rfmatch"),
        (["images/z.png"], "not HDF5"),
    ],
)
def test_incompatible_output_is_left_unchanged(capsys, arguments, expected_message):
    extract()
    h5py.File("foreign.h5", "w").close()
    before = Path(arguments[0]).read_bytes()
    assert main(["extract", "images", "--out", *arguments]) == 2
    assert expected_message in capsys.readouterr().err and Path(arguments[0]).read_bytes() == before
    assert not list(Path().rglob("*journal*"))


def test_files_beside_the_output_are_kept():
    write_images("f.h5.parts", {"own.png": load_small_pair()[0]})
    assert extract() == 0 and os.path.exists("f.h5.parts/own.png")


def test_second_writer_is_rejected_and_the_first_completes(matcher):
    def start_second_writer(items, label, total):
        assert_one_line_error(run_command("extract", "images", "--out", "f.h5"), "another process is writing f.h5")
        return items

    assert extract_directory(matcher, "images", "f.h5", progress=start_second_writer) == []
    assert len(read_features("f.h5", "z.png"))


def test_full_disk_keeps_the_old_file_and_the_finished_work():
    extract()
    before = Path("f.h5").read_bytes()
    write_images("images", {"new.png": load_small_pair()[0]})
    arguments = "extract", "images", "--out", "f.h5", "--backend", "cpu"
    assert_one_line_error(run_command(*arguments, max_file_bytes=len(before) + 5000), "cannot write f.h5")
    assert Path("f.h5").read_bytes() == before
    assert count_extracted_images(get_matcher()) == 0 and len(read_features("f.h5", "new.png"))
