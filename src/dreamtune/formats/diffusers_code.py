"""Lines of Python that load a result in diffusers, for the report and the model card. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from dreamtune.models.family import Family
from dreamtune.models.table import FAMILIES
from dreamtune.tensors.weight_files import WeightFile

# Why diffusers cannot be given a method's file, by method.
UNREAD_BY_DIFFUSERS = {"dora": "diffusers would drop DoRA's magnitudes", "lokr": "diffusers cannot read this LoKr"}


def script(opening: str, loads: Sequence[str], prompts: Sequence[str]) -> str:
    """A whole program, which opens a pipeline, loads weights into it, and generates an image of each prompt."""
    generations = [f"image = pipeline({prompt!r}).images[0]" for prompt in prompts]
    return "\n".join(["import diffusers", "", opening, *loads, *generations])


def open_pipeline(folder_or_repo: str) -> str:
    return f"pipeline = diffusers.DiffusionPipeline.from_pretrained({folder_or_repo!r})"


def open_single_file(path_or_url: str, family: Family | None = None) -> str:
    """The line that opens a single file. If its family is not known, a comment names the other classes to try."""
    candidates = [family] if family else list(FAMILIES.values())
    pipeline_class = candidates[0].pipeline_class
    line = f"pipeline = diffusers.{pipeline_class}.from_single_file({path_or_url!r})"
    others = [
        f"{other.title}: {other.pipeline_class}" for other in candidates if other.pipeline_class != pipeline_class
    ]
    return f"{line}  # {', '.join(others)}" if others else line


def load_lora(folder_or_repo: str, file_name: str) -> str:
    return f"pipeline.load_lora_weights({folder_or_repo!r}, weight_name={file_name!r})"


def load_embedding(file: Path, token: str) -> list[str]:
    """The lines that add a learnt token. diffusers takes the vectors for two text encoders only one at a time."""
    load = "pipeline.load_textual_inversion"
    if "clip_g" not in WeightFile(file).shapes:
        return [f"{load}({str(file)!r}, {token!r})"]
    return [
        "from safetensors.torch import load_file",
        f"vectors = load_file({str(file)!r})",
        f"{load}(vectors['clip_l'], {token!r}, pipeline.tokenizer, pipeline.text_encoder)",
        f"{load}(vectors['clip_g'], {token!r}, pipeline.tokenizer_2, pipeline.text_encoder_2)",
        "pipeline.text_encoder_2.text_model.eos_token_id = 49407  # or it would pool at the new token",
    ]
