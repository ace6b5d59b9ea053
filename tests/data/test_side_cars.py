"""Where a new caption is written."""

import unicodedata

import pytest

from dreamtune.data.folder import Folder
from dreamtune.settings import Concept

CAFE = unicodedata.normalize("NFC", "café")


@pytest.mark.parametrize(
    ("image", "neighbour", "expected"),
    [
        ("a.jpg", "b.png", "a.txt"),
        ("a.jpg", "sub/a.png", "a.txt"),
        ("a.jpg", "A.png", "a.jpg.txt"),
        (f"{CAFE}.jpg", unicodedata.normalize("NFD", f"{CAFE}.png"), f"{CAFE}.jpg.txt"),
    ],
)
def test_a_new_caption_serves_no_other_image_even_an_unchosen_one(tmp_path, image, neighbour, expected):
    (tmp_path / "sub").mkdir()
    (tmp_path / image).touch()
    (tmp_path / neighbour).touch()
    folder = Folder(tmp_path, Concept(extension=("jpg",)))
    assert folder.new_side_car(tmp_path / image) == tmp_path / expected
