"""Finding, decoding and captioning images as people have them."""

import json
import unicodedata
from io import BytesIO
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageCms, ImageOps

from dreamtune import DreamtuneError, Settings
from dreamtune.data.dataset import read_dataset
from dreamtune.data.views import Framing
from dreamtune.run.preflight import _review_data
from dreamtune.settings import Concept
from tests.helpers import Listener, distance, fingerprint, identical, photo, result

CAPTIONS = {"a.png": 'a "small" dog, café', "sub/b.png": "猫; on a mat"}


def read(data, listener=None, **options):
    dataset = read_dataset(Concept(data=str(data), **options), 0, Listener())
    _review_data([dataset], Settings(data="-"), listener or Listener())
    return dataset.examples


def captions(data, **options):
    return [example.entry.captions[0] for example in read(data, **options)]


def as_trained(folder):
    (example,) = read(folder, prompt="x")
    return example.size, Framing.without_model(Concept(), 64).views(example)[0].render()


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "my [best] фото"
    path.mkdir()
    return path


@pytest.fixture
def pair(folder):
    (folder / "sub").mkdir()
    for seed, name in enumerate(CAPTIONS):
        photo(seed=seed).save(folder / name)
    return folder


@pytest.mark.parametrize("name", ["a.JPG", "a.jpeg", "a.png", "a.webp", "a.avif", "a.HEIC", "a.tif", "a.bmp"])
@pytest.mark.windows
def test_formats(folder, name):
    photo().save(folder / name, quality=95) if name != "a.tif" else photo().save(folder / name)
    assert distance(as_trained(folder)[1], photo()) < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright_before_they_are_measured(folder, suffix, orientation):
    upright = photo((640, 360))
    pixels = np.asarray(upright)
    across = pixels.transpose(1, 0, 2)
    stored = [
        pixels,
        pixels[:, ::-1],
        pixels[::-1, ::-1],
        pixels[::-1],
        across,
        across[::-1],
        across[::-1, ::-1],
        across[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored[orientation - 1]).save(folder / f"a.{suffix}", exif=exif.tobytes())
    size, seen = as_trained(folder)
    assert size == (640, 360)
    assert distance(seen, ImageOps.fit(upright, seen.size)) < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_hides_under_transparency_is_not_learnt(folder, mode):
    hidden = Image.new("RGBA", (64, 64), (200, 0, 0, 0))
    hidden.paste((0, 0, 0, 255), (0, 0, 32, 64))
    (hidden.quantize() if mode == "P" else hidden.convert(mode)).save(folder / "a.png")
    seen = as_trained(folder)[1]
    assert [seen.getpixel((x, 9)) for x in (5, 60)] == [(0, 0, 0), (255, 255, 255)]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_grey_is_scaled_not_clipped(folder, suffix):
    ramp = np.tile(np.arange(64) * 4, (64, 1))
    Image.fromarray((ramp * 257).astype(np.uint16)).save(folder / f"a.{suffix}")
    assert np.array_equal(np.asarray(as_trained(folder)[1])[..., 1], ramp)


def test_a_colour_profile_is_applied(folder):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    Image.new("RGB", (64, 64), "red").save(folder / "a.png", icc_profile=swapped)
    assert as_trained(folder)[1].getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=2)


def test_litter_is_passed_over_and_other_files_are_named(folder):
    for name in ("a.jpg", "._a.jpg", ".DS_Store", "Thumbs.db", "@eaDir/a.jpg", ".ipynb_checkpoints/a.jpg", "b.cr2"):
        (folder / name).parent.mkdir(exist_ok=True)
        photo().save(folder / name, "JPEG")
    listener = Listener()
    assert [Path(example.entry.name).name for example in read(folder, listener, prompt="x")] == ["a.jpg"]
    assert listener.said == f"Skipped 1 file:\n  {folder / 'b.cr2'}: not a kind of image that dreamtune reads\n"


def test_held_out_splits_are_not_trained_on(folder):
    for split in ("train", "test"):
        (folder / split).mkdir()
        photo().save(folder / split / "a.png")
        (folder / split / "metadata.jsonl").write_text(json.dumps({"file_name": "a.png", "text": split}))
    assert captions(folder) == ["train"]


def test_all_broken_images_are_named_at_once(pair):
    whole = BytesIO()
    photo((400, 400)).save(whole, "JPEG")
    (pair / "cut.jpg").write_bytes(whole.getvalue()[:3000])
    (pair / "empty.png").touch()
    (pair / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(DreamtuneError, match=r"(?s)3 files must be mended.*a\.txt.*cut\.jpg.*empty\.png"):
        read(pair, prompt="x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("side_car", ["{stem}.txt", "{stem}.TXT", "{stem}.caption", "{stem}.png.txt"])
def test_side_cars(pair, encoding, side_car):
    for name, text in CAPTIONS.items():
        (pair / side_car.format(stem=name[:-4])).write_bytes((text.replace(" ", "\r\n", 1) + "\r\n").encode(encoding))
    assert captions(pair) == list(CAPTIONS.values())


def test_a_legacy_code_page_is_refused_by_name(pair):
    (pair / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(DreamtuneError, match=r"a\.txt: is not UTF-8"):
        read(pair, prompt="x")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", "\n\n".join(json.dumps({"file_name": n, "text": t}) for n, t in CAPTIONS.items())),
        ("metadata.csv", 'file_name,text\na.png,"a ""small"" dog, café"\nsub/b.png,猫; on a mat\n'),
        (
            "Metadata.CSV",
            "\ufeffMy dogs;\r\n;\r\nCaption;File_Name\r\n"
            '"猫; on a mat";sub\\B.PNG\r\n;\r\n"a ""small"" dog, café";./a.png',
        ),
    ],
)
@pytest.mark.windows
def test_metadata(pair, name, text):
    (pair / name).write_bytes(text.encode())
    assert captions(pair) == list(CAPTIONS.values())


def test_parquet_metadata_with_a_chosen_column(pair):
    table = pyarrow.table({"file_name": list(CAPTIONS), "blip": list(CAPTIONS.values())})
    pyarrow.parquet.write_table(table, pair / "metadata.parquet")
    with pytest.raises(DreamtuneError, match="It has: file_name, blip"):
        read(pair)
    assert captions(pair, caption_column="blip") == list(CAPTIONS.values())


def test_names_match_in_either_unicode_form(folder):
    photo().save(folder / unicodedata.normalize("NFD", "é.png"))
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "é.png", "text": "found"}))
    assert captions(folder) == ["found"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no captions"),
        ({"a.txt": "x"}, r"(?s)1 image with none.*b\.png"),
        ({"a.txt": "x", "a.caption": "y"}, "disagree"),
        ({"metadata.csv": "file_name,text\ngone.png,x"}, r"gone\.png: metadata.csv names it"),
        ({"metadata.csv": "file_name,text\na.png,a dog, running"}, "line 2: more cells"),
        ({"metadata.csv": 'file_name,text\na.png,"a dog\nsub/b.png,a cat'}, "line 3"),
        ({"metadata.csv": "picture,text\na.png,x"}, "needs a column named file_name"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": "x"}\n{oops'}, "line 2"),
    ],
)
def test_captions_that_cannot_be_trusted_are_refused(pair, files, message):
    for name, text in files.items():
        (pair / name).write_text(text)
    with pytest.raises(DreamtuneError, match=message):
        read(pair)


def test_the_prompt_fills_in_or_takes_over(pair):
    (pair / "a.txt").write_text("its own")
    assert captions(pair, prompt="a\u00a0sks ") == ["its own", "a sks"]
    assert captions(pair, prompt="sks", ignore_captions=True) == ["sks", "sks"]


@pytest.mark.parametrize("layout", ["saved", "saved splits", "repository", "file"])
@pytest.mark.windows
def test_a_hugging_face_dataset_trains_as_its_folder_does(pair, tmp_path, train, layout, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    (pair / "metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": n, "text": t}) for n, t in CAPTIONS.items())
    )
    rows = {
        "picture": [{"bytes": (pair / name).read_bytes(), "path": None} for name in CAPTIONS],
        "text": list(CAPTIONS.values()),
    }
    dataset, root = datasets.Dataset.from_dict(rows).cast_column("picture", datasets.Image()), tmp_path / "set"
    if layout.startswith("saved"):
        (dataset if layout == "saved" else datasets.DatasetDict(train=dataset, test=dataset.select([0]))).save_to_disk(
            root
        )
    else:
        (root / "data").mkdir(parents=True)
        dataset.to_parquet(root / "data/train-00000-of-00001.parquet")
        dataset.select([0]).to_parquet(root / "data/test-00000-of-00001.parquet")
    root = root.rename(tmp_path / "set [1]")
    before = fingerprint(root)
    run = train(root / "data/train-00000-of-00001.parquet" if layout == "file" else root, prompt=None)
    assert identical(result(run), result(train(pair, prompt=None, output="from-folder")))
    assert fingerprint(root) == before
