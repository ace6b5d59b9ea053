"""`dreamtune demo`: the ordinary `train` and `sample`, on a model small enough for any laptop."""

from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from dreamtune.api.sample import sample
from dreamtune.api.train import train
from dreamtune.data.sheets import sheet
from dreamtune.data.side_cars import NEW_CAPTION_SUFFIX
from dreamtune.files import check_writable, naming, user_path
from dreamtune.files.text import check_utf8
from dreamtune.miniature.drawing import CHARACTER, COLOURS, Canvas
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter

CAPTION = "a sks creature on {}"
# Each training image's background, and the x, y and radius of the character in it.
POSES = {
    "blue": (0.50, 0.54, 0.29),
    "white": (0.46, 0.52, 0.27),
    "pink": (0.54, 0.55, 0.28),
    "orange": (0.52, 0.50, 0.26),
    "black": (0.48, 0.56, 0.30),
}
NEW_BACKGROUNDS = ("yellow", "purple", "grey", "green")
GUIDANCE = 3.0


def demo(output: str | Path = "runs/demo", *, reporter: Reporter | None = None) -> Path:
    """Teaches the miniature model a new character, and returns the before-and-after sheet."""
    with reporting(reporter) as reporter, TemporaryDirectory() as scratch:
        output = user_path(output)
        check_utf8("--output", str(output.absolute()))
        images = write_demo_images(output / "demo-pictures")
        # It must work on any laptop, also one whose card PyTorch cannot use.
        from dreamtune.runtime.installation import idle_card_problem

        problem = idle_card_problem()
        device = "cpu" if problem else "auto"
        run = train(images[0].parent, model="miniature", output=output, name="demo", device=device, reporter=reporter)
        before = _sample_new_backgrounds("miniature", scratch, device)
        after = _sample_new_backgrounds(run, scratch, device)
        path = run / "before-and-after.png"
        _write_sheet(path, images, before, after)
        reporter.say(f"dreamtune works. See what it learnt: {path}")
        if problem:
            reporter.say(f"It ran on the CPU, though. {problem}")
        return path


def write_demo_images(folder: Path) -> list[Path]:
    """Writes the captioned training images of the character, and returns their files."""
    check_writable(folder)
    paths = [folder / f"{background}.png" for background in POSES]
    for path, (background, pose) in zip(paths, POSES.items(), strict=True):
        canvas = Canvas(COLOURS[background], *pose)
        CHARACTER.draw(canvas)
        with naming(path):
            canvas.image().save(path)
            path.with_suffix(NEW_CAPTION_SUFFIX).write_text(CAPTION.format(background), encoding="utf-8")
    return paths


def _sample_new_backgrounds(source: str | Path, folder: str, device: str) -> list[Path]:
    prompts = [CAPTION.format(background) for background in NEW_BACKGROUNDS]
    return sample(source, prompt=prompts, guidance=GUIDANCE, output=folder, device=device, reporter=Reporter())


def _write_sheet(path: Path, training: list[Path], before: list[Path], after: list[Path]) -> None:
    prompts = CAPTION.format(" / ".join(NEW_BACKGROUNDS))
    sections = [
        ("The five training images", [Image.open(file) for file in training]),
        (f'Before: "{prompts}"', [Image.open(file) for file in before]),
        (f'After: "{prompts}"', [Image.open(file) for file in after]),
    ]
    with naming(path):
        sheet(sections, 128, 5).save(path)
