import pytest

from tests.helpers import photo
from tests.models.flow.stock import FAMILIES, stock_class

CAPTIONS = [
    "a dog",
    "a red dog",
    "a photo of sks dog that runs over a meadow, under a sky that is full of small clouds",
]


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def stock(family, tiny_flow):
    return stock_class(family)(tiny_flow(family))


@pytest.fixture
def captioned(tmp_path):
    """Three oblong images, with captions of three lengths."""
    folder = tmp_path / "captioned"
    folder.mkdir()
    for number, caption in enumerate(CAPTIONS):
        photo((96, 64), number).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption)
    return folder


@pytest.fixture
def options(family, tiny_flow, captioned):
    """What `train` and `trainer` need to put all three images into each step of the family's tiny model."""
    framing = {"resolution": 96, "height": 64, "crop": "center"}
    return {"data": captioned, "model": tiny_flow(family), "layers": "transformer", "batch_size": 3, **framing}
