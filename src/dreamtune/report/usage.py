"""How to load a run's result in other programs."""

from dataclasses import dataclass
from pathlib import Path

from dreamtune.formats.names import EMBEDDING_FILE, LORA_FILE
from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.run.folder import RunFolder
from dreamtune.run.written import Result
from dreamtune.settings import Resolved
from dreamtune.settings.recipes import folder_name
from dreamtune.tensors.weight_files import WeightFile

UNREAD_BY_DIFFUSERS = {"dora": "diffusers would drop DoRA's magnitudes", "lokr": "diffusers cannot read this LoKr"}


@dataclass(frozen=True)
class Instruction:
    words: str
    code: str = ""


def usage(run: RunFolder, settings: Resolved, result: Result) -> dict[str, list[Instruction]]:
    """By program."""
    name = folder_name(settings.name).replace(" ", "_")
    folder = run.path.absolute()
    files = {path.name: path for path in (*result.paths, *result.copies)}
    # kohya's own file loads everywhere. The other old commands' do not, so the run folder's copy is the one to use.
    lora = files.get(f"{settings.name}.safetensors") or files.get(LORA_FILE, folder / LORA_FILE)
    embedding = files.get(EMBEDDING_FILE, folder / EMBEDDING_FILE)
    pipeline = next((path for path in result.paths if path.is_dir()), None)
    comfy: list[Instruction] = []
    a1111: list[Instruction] = []
    if settings.method == "full":
        convert = Instruction("Make a single file:", f'dreamtune convert "{folder}" {name}.safetensors')
        comfy += [convert, Instruction("Put it in models/checkpoints, and choose it in the Load Checkpoint node.")]
        a1111 += [convert, Instruction("Put it in models/Stable-diffusion, and choose it as the checkpoint.")]
    if settings.has_adapter:
        comfy += [
            Instruction(f"Copy {_shown(lora, folder)} to", f"models/loras/{name}.safetensors"),
            Instruction("Choose it in a Load LoRA node after Load Checkpoint, with both MODEL and CLIP through it."),
        ]
        a1111 += [
            Instruction(f"Copy {_shown(lora, folder)} to", f"models/Lora/{name}.safetensors"),
            Instruction("Add to the prompt:", f"<lora:{name}:1>"),
        ]
    if token := settings.token:
        word = embedding_name(token)
        comfy += [
            Instruction(f"Copy {_shown(embedding, folder)} to", f"models/embeddings/{word}.safetensors"),
            Instruction(f"Where the prompt has {token}, write", f"embedding:{word}"),
        ]
        a1111 += [
            Instruction(f"Copy {_shown(embedding, folder)} to", f"embeddings/{word}.safetensors"),
            Instruction("Its name in a prompt calls it up:", word),
        ]
    diffusers = _diffusers(folder, settings, f"{name}-merged", pipeline or lora, embedding)
    return {"ComfyUI": comfy, "A1111": a1111, "diffusers": diffusers}


def _shown(file: Path, folder: Path) -> str:
    return file.name if file.parent == folder else str(file)


def embedding_name(token: str) -> str:
    """ComfyUI and A1111 call an embedding up by its file's name."""
    return folder_name(token.strip("<>")).replace(" ", "_")


def _diffusers(folder: Path, settings: Resolved, merged: str, weights: Path, embedding: Path) -> list[Instruction]:
    model, before, loads = SHORT_NAMES.get(settings.model, settings.model), [], []
    if settings.method == "full" and weights.is_dir():
        model = str(weights)
    elif settings.method == "full":  # an old script's command put the result elsewhere, in a format of its own
        model, before = merged, [Instruction("Make a pipeline folder:", f'dreamtune convert "{folder}" {merged}')]
    elif reason := UNREAD_BY_DIFFUSERS.get(settings.method):
        model, command = merged, f'dreamtune convert "{folder}" {merged} --merge'
        before = [Instruction(f"{reason}, so merge it into the base model first:", command)]
    elif settings.has_adapter:
        loads.append(f"pipeline.load_lora_weights({str(weights.parent)!r}, weight_name={weights.name!r})")
    if settings.token and embedding.is_file():
        loads += _embedding_code(embedding, settings.token)
    if Path(model).is_file():
        opening = f"StableDiffusionPipeline.from_single_file({model!r})  # SDXL: StableDiffusionXLPipeline"
    else:
        opening = f"DiffusionPipeline.from_pretrained({model!r})"
    prompts = [*(preview.prompt for preview in settings.each_preview()), *(x.prompt for x in settings.each_concept())]
    prompt = next(filter(None, prompts), settings.token or "your prompt")
    code = [
        "import diffusers",
        "",
        f"pipeline = diffusers.{opening}",
        *loads,
        f"image = pipeline({prompt!r}).images[0]",
    ]
    return [*before, Instruction("In Python:", "\n".join(code))]


def _embedding_code(file: Path, token: str) -> list[str]:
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
