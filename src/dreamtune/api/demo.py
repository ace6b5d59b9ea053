"""`dreamtune demo`: the ordinary `train` and `sample`, on a model small enough for any laptop."""

from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from dreamtune.api.sample import sample
from dreamtune.api.train import train
from dreamtune.data.sheets import sheet
from dreamtune.errors import check_utf8
from dreamtune.files import check_writable, naming, user_path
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
        pictures = write_demo_images(output / "demo-pictures")
        # It must work on any laptop, also one whose card PyTorch cannot use.
        from dreamtune.runtime.installation import idle_card_problem

        device = "cpu" if (problem := idle_card_problem()) else "auto"
        run = train(pictures[0].parent, model="miniature", output=output, name="demo", device=device, reporter=reporter)
        prompts = [CAPTION.format(background) for background in NEW_BACKGROUNDS]
        before, after = (
            sample(source, prompt=prompts, guidance=GUIDANCE, output=scratch, device=device, reporter=Reporter())
            for source in ("miniature", run)
        )
        asked, path = f'"{CAPTION.format(" / ".join(NEW_BACKGROUNDS))}"', run / "before-and-after.png"
        rows = {"The five training images": pictures, f"Before: {asked}": before, f"After: {asked}": after}
        sections = [(heading, [Image.open(file) for file in files]) for heading, files in rows.items()]
        with naming(path):
            sheet(sections, 128, 5).save(path)
        reporter.say(f"dreamtune works. See what it learnt: {path}")
        if problem:
            reporter.say(f"It ran on the CPU, though. {problem}")
        return path


def write_demo_images(folder: Path) -> list[Path]:
    check_writable(folder)
    paths = [folder / f"{background}.png" for background in POSES]
    for path, (background, pose) in zip(paths, POSES.items(), strict=True):
        canvas = Canvas(COLOURS[background], *pose)
        CHARACTER.draw(canvas)
        with naming(path):
            canvas.picture().save(path)
            path.with_suffix(".txt").write_text(CAPTION.format(background), encoding="utf-8")
    return paths
