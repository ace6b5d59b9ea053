"""Pairs of images, as `check` and training's reader see them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.data.edits import Edit, read_references
from dreamtune.data.framed import read_framed
from dreamtune.settings import Concept
from tests.helpers import distance, photo


@pytest.fixture(autouse=True)
def pairs(own_folders):
    for folder in ("after/sub", "before/sub"):
        Path(folder).mkdir(parents=True)
    for number, name in enumerate(["a", "sub/b.c"]):
        photo((96, 64), number).save(f"after/{name}.png")
        photo((192, 128), 10 + number).save(f"before/{name}.BMP")


def check(listener=None, **options):
    usual = {"prompt": "edit", "references": "before", "resolution": 64}
    return dreamtune.check("after", reporter=listener or dreamtune.Reporter(), **usual | options)


def read(**options):
    usual = {"data": "after", "prompt": "edit", "references": "before", "resolution": 64}
    return read_framed(Concept(**usual | options), 0, dreamtune.Reporter())


def broken(**options):
    return {Path(item["path"]).name: item["reason"] for item in check(**options)["skipped"] if item["broken"]}


def test_a_reference_is_turned_scaled_cropped_and_mirrored_with_its_image():
    Path("before/a.BMP").unlink()
    exif = Image.Exif()
    exif[0x0112] = 6
    # The same scene, larger, a little stretched, and stored on its side.
    photo((292, 192)).transpose(Image.Transpose.ROTATE_90).save("before/a.jpg", exif=exif, quality=98)
    framed = read(crop="random", flip=True)
    views = framed.framing.views(framed.dataset.examples[0])
    assert len({view.references[0].recipe() for view in views}) == 18
    for view in views:
        assert distance(view.references[0].render(), view.render()) < 1.5
    assert distance(views[0].render(), views[2].render()) > 5


def test_a_transparent_reference_is_laid_on_the_background(listener):
    Path("before/a.BMP").unlink()
    Image.new("RGBA", (96, 64)).save("before/a.png")
    (reference,) = check(listener, background="red", dump="dump")["images"][0]["references"]
    assert Image.open(reference["dump"]).getpixel((5, 5)) == (255, 0, 0)
    assert "Transparent, so laid on red: 1 image" in listener.said


def test_check_shows_each_reference_beside_its_image():
    images = check(dump="dump", sheet="sheet.png", crop="center")["images"]
    assert [Path(image["references"][0]["path"]).name for image in images] == ["a.BMP", "b.c.BMP"]
    sheet = Image.open("sheet.png")
    for number, image in enumerate(images):
        before = ImageOps.fit(photo((192, 128), 10 + number), (64, 64))
        assert distance(Image.open(image["references"][0]["dump"]), before) < 1
        for column, expected in enumerate([before, Image.open(image["dump"])], 2 * number):
            cell = sheet.crop((8 + 168 * column, 30, 168 + 168 * column, 190))
            assert distance(cell.resize((64, 64)), expected) < 2
    with pytest.raises(DreamtuneError, match="inside the references"):
        check(dump="before/dump")


def test_a_missing_ambiguous_damaged_or_misshapen_reference_is_named():
    for name in ("missing", "twice", "damaged", "square"):
        photo((96, 64)).save(f"after/{name}.png")
    for name in ("twice.png", "twice.jpg", "spare.png"):
        photo((96, 64)).save(f"before/{name}")
    Path("before/damaged.png").write_text("no")
    photo().save("before/square.png")
    reasons = broken()
    assert len(reasons) == 4
    assert f"no image {Path('before/missing')}.*" in reasons["missing.png"]
    assert f"twice.jpg or {Path('before/twice.png')}" in reasons["twice.png"]
    assert "damaged.png: not an image" in reasons["damaged.png"]
    assert "square.png is of another shape: 64x64" in reasons["square.png"]
    assert "spare.png: the reference of no image" in str([str(item) for item in read().dataset.skipped])
    for folder, message in [("absent", "no folder of references"), ("after", "is the data itself")]:
        with pytest.raises(DreamtuneError, match=message):
            check(references=folder)


def test_images_of_one_name_each_take_the_reference_of_their_own_extension():
    photo((96, 64)).save("after/a.bmp")
    assert broken().keys() == {"a.png"}
    photo((96, 64)).save("before/a.png")
    found = {Path(image["path"]).name: Path(image["references"][0]["path"]).name for image in check()["images"]}
    assert found == {"a.bmp": "a.BMP", "a.png": "a.png", "b.c.png": "b.c.BMP"}


def test_one_folder_may_lie_in_the_other():
    shutil.copytree("before", "after/inner")
    report = check(references=Path("after/inner").absolute())
    assert (len(report["images"]), report["skipped"]) == (2, [])
    shutil.rmtree("after/inner")
    shutil.move("after", "before/after")
    dataset = read(data="before/after").dataset
    assert (len(dataset.examples), dataset.skipped) == (2, [])


def test_the_digest_follows_the_references_and_their_order():
    shutil.copytree("before", "other")
    assert read(references="other").dataset.digest() == read().dataset.digest()
    photo((96, 64), 99).save("other/a.BMP")
    choices = [(), "before", "other", ("before", "other"), ("other", "before")]
    assert len({read(references=choice).dataset.digest() for choice in choices}) == len(choices)


def test_an_edit_takes_the_shape_of_its_references():
    photo((3000, 2000)).save("wide.jpg")
    references = read_references([Path("wide.jpg"), Path("before/a.BMP")])
    edit = Edit.of(references, (1024, 1024), 32, exact=False)
    assert {edit.size, *(view.size for view in edit.references)} == {(1248, 832)}
    edit = Edit.of(references, (64, 96), 16, exact=True)
    assert (edit.size, np.shape(edit.references[0].render())) == ((64, 96), (64, 96, 3))
    photo().save("square.png")
    with pytest.raises(DreamtuneError, match=r"wide\.jpg is 3000x2000 and square\.png is 64x64"):
        read_references([Path("wide.jpg"), Path("square.png")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "sdxl"}, "--references is not for SDXL.*FLUX.2 klein"),
        ({"class_prompt": "a dog"}, "Class images have no references"),
        ({"output": "before/run"}, "inside the references"),
    ],
)
def test_what_cannot_go_with_references_is_refused_before_anything_downloads(train, options, message):
    with pytest.raises(DreamtuneError, match=message):
        train("after", **{"references": "before", "model": "klein-4b"} | options)


@pytest.mark.slow
def test_a_model_that_only_edits_warns_of_missing_references(train, tiny_flow, listener):
    run = train("after", model=tiny_flow("qwen_image_edit"), resolution=64, steps=1)
    assert "is given none. Name them with --references." in listener.said
    dreamtune.sample(run, prompt="edit", steps=1, device="cpu", reporter=listener)
    assert "is given none. Name them with --reference." in listener.said


def test_a_model_that_does_not_edit_refuses_to_sample_with_a_reference():
    with pytest.raises(DreamtuneError, match="--reference is not for SDXL"):
        dreamtune.sample("sdxl", prompt="edit", reference="before/a.BMP")
