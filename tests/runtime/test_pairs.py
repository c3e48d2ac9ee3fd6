import unicodedata

import pytest

from runtime import InputError
from runtime.pairs import generate_sequential_pairs, read_pairs, write_pairs


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa.png\td/b.png\r\n\r\n",
        "# pairs\nquery reference\na.png, d/b.png  # good\nd/b.png a.png",
        ",score,query,reference\n0,-1.5e-3,a.png,d/b.png",
        "./a.png;d\\b.png;0.9",
        "#d/b.png a.png\na.png d/b.png",
    ],
)
def test_pair_list_variants_give_the_same_pairs(tmp_path, text):
    (tmp_path / "pairs.txt").write_bytes(text.encode())
    assert read_pairs(tmp_path / "pairs.txt", ["a.png", "d/b.png"]) == [("a.png", "d/b.png")]


def test_unusual_names_survive_a_round_trip(tmp_path):
    pairs = [("#1.png", "a b,c.png"), ("=1+1.png", "#1.png"), ("<b>.png", "<b>.png")]
    write_pairs(tmp_path / "pairs.txt", pairs)
    assert read_pairs(tmp_path / "pairs.txt", {name for pair in pairs for name in pair}) == pairs


def test_decomposed_file_name_matches_its_composed_spelling(tmp_path):
    decomposed_name = unicodedata.normalize("NFD", "é.png")
    (tmp_path / "pairs.txt").write_text("a.png é.png", encoding="utf-8")
    assert read_pairs(tmp_path / "pairs.txt", ["a.png", decomposed_name]) == [("a.png", decomposed_name)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"\na.png", "line 2: expected two"),
        (b"a.png c.png", "no image 'c.png'"),
        (b"", "no pairs"),
        (b"a.png \xe9.png", "not UTF-8"),
    ],
)
def test_invalid_pair_list_names_the_cause(tmp_path, content, expected_message):
    (tmp_path / "pairs.txt").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        read_pairs(tmp_path / "pairs.txt", ["a.png"])


def test_sequential_pairs_end_at_the_last_image():
    assert list(map("".join, generate_sequential_pairs(list("abcd"), 2))) == ["ab", "ac", "bc", "bd", "cd"]
