"""What the MindSpore engine lacks."""

from dreamtune.errors import DreamtuneError, listed
from dreamtune.settings import Settings
from dreamtune.settings.options import flag

# Each setting that the engine limits, with the values that it takes.
ALLOWED: dict[str, tuple[object, ...]] = {
    "method": ("lora", "full"),
    "train_text_encoder": (None, False),
    "token": (None,),
    "shuffle_tags": (False,),  # these two put the text encoder into the step
    "tag_dropout": (0,),
    "max_weight_norm": (None,),
    "lora_plus": (1,),
    "optimizer": ("adamw",),
    "ema": (False,),
    "precision": ("auto", "fp32", "fp16"),
    "processes": (1,),
    "device": ("auto", "cpu"),
    "gradient_checkpointing": (False,),
    "tf32": (False,),
    "eager": (False,),
}


def refuse_lacking(settings: Settings) -> None:
    lacking = {
        flag(name) if value is True else f"{flag(name)} {value}"
        for table in (vars(settings), *settings.concepts)
        for name, value in table.items()
        if name in ALLOWED and value not in ALLOWED[name]
    }
    if settings.engine == "mindspore" and lacking:
        advice = "Leave them out, or use --engine torch"
        raise DreamtuneError(f"--engine mindspore lacks these options. {advice}:{listed(sorted(lacking))}")
