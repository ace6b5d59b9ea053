"""`dreamtune demo`: the ordinary `train` and `sample`, on a model small enough for any laptop."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from dreamtune.api.sample import sample
from dreamtune.api.train import train
from dreamtune.console import reporting
from dreamtune.events import Reporter
from dreamtune.files import check_writable
from dreamtune.miniature.drawing import CHARACTER, COLOURS, Canvas

CAPTION = "a sks creature on {}"
# Each training picture's background, and the x, y and radius of the character in it.
POSES = {
    "blue": (0.50, 0.54, 0.29),
    "white": (0.46, 0.52, 0.27),
    "pink": (0.54, 0.55, 0.28),
    "orange": (0.52, 0.50, 0.26),
    "black": (0.48, 0.56, 0.30),
}
NEW_BACKGROUNDS = ("yellow", "purple", "grey", "green")
RECIPE: dict[str, Any] = {
    "model": "miniature",
    "rank": 8,
    "layers": "transformer",
    "lr": 1e-3,
    "steps": 300,
    "batch_size": 5,
    "schedule": "cosine",
}
GUIDANCE = 3.0
CELL, GAP, HEADING = 128, 8, 30


def demo(output: str | Path = "runs/demo", *, reporter: Reporter | None = None) -> Path:
    """Teaches the miniature model a new character, and returns the before-and-after sheet."""
    with reporting(reporter) as reporter, TemporaryDirectory() as scratch:
        output = Path(output).expanduser()
        pictures = write_pictures(output / "demo-pictures")
        run = train(pictures[0].parent, output=output, name="demo", reporter=reporter, **RECIPE)
        prompts = [CAPTION.format(background) for background in NEW_BACKGROUNDS]
        before, after = (
            sample(source, prompt=prompts, guidance=GUIDANCE, output=scratch, reporter=Reporter())
            for source in ("miniature", run)
        )
        sheet = run / "before-and-after.png"
        asked = f'"{CAPTION.format(" / ".join(NEW_BACKGROUNDS))}"'
        _sheet({"The five training pictures": pictures, f"Before: {asked}": before, f"After: {asked}": after}).save(
            sheet
        )
        reporter.say(f"dreamtune works. See what it learnt: {sheet}")
        return sheet


def write_pictures(folder: Path) -> list[Path]:
    check_writable(folder)
    paths = [folder / f"{background}.png" for background in POSES]
    for path, (background, pose) in zip(paths, POSES.items(), strict=True):
        canvas = Canvas(COLOURS[background], *pose)
        CHARACTER.draw(canvas)
        canvas.picture().save(path)
        path.with_suffix(".txt").write_text(CAPTION.format(background), encoding="utf-8")
    return paths


def _sheet(rows: dict[str, list[Path]]) -> Image.Image:
    columns, height = max(map(len, rows.values())), HEADING + CELL + GAP
    sheet = Image.new("RGB", (GAP + columns * (CELL + GAP), len(rows) * height), (228, 228, 228))
    for row, (heading, paths) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((GAP, row * height + GAP), heading, "black", ImageFont.load_default(16))
        for column, path in enumerate(paths):
            with Image.open(path) as picture:
                enlarged = picture.resize((CELL, CELL), Image.Resampling.LANCZOS)
            sheet.paste(enlarged, (GAP + column * (CELL + GAP), row * height + HEADING))
    return sheet
