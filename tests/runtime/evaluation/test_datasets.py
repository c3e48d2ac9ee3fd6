"""The text files of the datasets."""

import numpy as np
import pytest

from runtime import InputError
from runtime.evaluation.datasets import load_posed_pairs, read_homography
from tests.helpers.datasets import write_posed


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0 10.5\r\n0 1 0\r\n\r\n0 0 1\r\n",
        "# H\n1\t0\t1.05E+01\n0\t1\t0  # y\n0\t0\t1",
        "Homography 1 to 2\n1,0,10.5;0,1,0;0,0,1",
    ],
)
def test_matrix_formats_give_the_same_values(tmp_path, text):
    (tmp_path / "H").write_bytes(text.encode())
    np.testing.assert_array_equal(read_homography(tmp_path / "H"), [[1, 0, 10.5], [0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("1 0 10,5\n0 1 0\n0 0 1", "10 numbers"),
        ("1 0 0\n0 l 0\n0 0 1", "line 2"),
        ("nan 0 0\n0 1 0\n0 0 1", "line 1"),
        ("0 " * 9, "singular"),
    ],
)
def test_invalid_matrix_error_names_the_cause(tmp_path, text, expected_message):
    (tmp_path / "H").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_homography(tmp_path / "H")


def test_posed_pair_list_accepts_header_and_rejects_short_line(tmp_path):
    pairs_path = write_posed(tmp_path / "scene") / "pairs.txt"
    line = pairs_path.read_text()
    pairs_path.write_text("name0 name1 rot0 rot1 K0 K1 T_0to1\n\n" + line.replace(" ", "\t") + "\r\n")
    [pair] = load_posed_pairs(pairs_path)
    assert (pair.path1.name, pair.intrinsics[1, 0, 2], pair.T_0to1[0, 3]) == ("right.png", 342, -0.193)
    pairs_path.write_text(f"{line}\n{line[:-4]}")
    with pytest.raises(InputError, match=r"line 2: .* got 37"):
        load_posed_pairs(pairs_path)
