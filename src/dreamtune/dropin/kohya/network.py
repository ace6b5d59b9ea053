"""kohya's networks, those of LyCORIS, and its optimizers."""

from typing import Any

from dreamtune.dropin.flags import Given, refuse, truth
from dreamtune.dropin.translation import Job
from dreamtune.errors import DreamtuneError
from dreamtune.settings.optimization import named_value

NUMBERS: dict[str, tuple[str, Any]] = {
    "conv_dim": ("conv_rank", int),
    "conv_alpha": ("conv_alpha", float),
    "dropout": ("dropout", float),
    "rank_dropout": ("rank_dropout", float),
    "module_dropout": ("module_dropout", float),
    "loraplus_lr_ratio": ("lora_plus", float),
    "factor": ("lokr_factor", int),
}
ALGORITHMS = {"lora": "lora", "locon": "lora", "lokr": "lokr"}
PRESETS = {"full": "all", "attn-mlp": "transformer", "attn-only": "attention"}
OFF = ("false", "none", "0")
PAGED = {"pagedadamw": "adamw", "pagedadamw32bit": "adamw", "pagedadamw8bit": "adamw8bit"}  # the same updates
WHOLE_INNER_RANK = 100_000
ADAM_ARGUMENTS = {"weight_decay": ("weight_decay",), "eps": ("epsilon",), "betas": ("beta1", "beta2")}
# The libraries' own defaults, which are what kohya leaves in place.
LIBRARY_DEFAULTS: dict[str, dict[str, bool]] = {
    "prodigy": {"use_bias_correction": False, "safeguard_warmup": False},
    "lion": {},
    "adafactor": {"relative_step": True, "scale_parameter": True},
}


def network(job: Job) -> None:
    given, options = job.given, job.options
    if not ("start_from" in options and given["dim_from_weights"]):
        options["rank"] = given["network_dim"] or 4
        options["alpha"] = given["network_alpha"] or options["rank"]
    _arguments(job)
    unet = _unet_lr(given)
    text = _text_encoder_lr(given)
    if not (unet or text):
        raise DreamtuneError("These learning rates and --network_train flags leave nothing to train.")
    options |= {"lr": unet or text, "freeze_unet": not unet, "train_text_encoder": bool(text)}
    options["text_encoder_lr"] = text or None


def _unet_lr(given: Given) -> float:
    if given["network_train_text_encoder_only"]:
        return 0.0
    return float(given["learning_rate"] if given["unet_lr"] is None else given["unet_lr"])


def _text_encoder_lr(given: Given) -> float:
    if given["network_train_unet_only"]:
        return 0.0
    rates = set(given["text_encoder_lr"] or [given["learning_rate"]])
    if len(rates) > 1:
        refuse("a different --text_encoder_lr for each encoder")
    return float(rates.pop())


def _arguments(job: Job) -> None:
    options, lycoris = job.options, job.one_of("network_module", {"networks.lora": False, "lycoris.kohya": True})
    left = {key: text for key, _, text in (word.partition("=") for word in job.given["network_args"])}
    try:
        for key in NUMBERS.keys() & left.keys():
            name, kind = NUMBERS[key]
            options |= {name: value} if (value := kind(left[key])) > 0 else {}
        if lycoris:
            _lycoris(job, left)
        elif "conv_rank" in options:
            options |= {"layers": "all", "conv_alpha": options.get("conv_alpha", 1.0)}
    except (KeyError, ValueError) as error:
        words = job.given["network_args"]
        refuse(
            "--network_args "
            f"{' '.join([word for word in words if repr(word.partition('=')[2]) in str(error)] or words)}"
        )
    if (idle := "loraplus_lr_ratio" if options["method"] == "lokr" else "factor") in left:
        job.given.notes.append(f"Not needed: {idle} (it means nothing to a {options['method']}).")
    if left.pop("bypass_mode", None):
        job.given.notes.append("Not needed: bypass_mode (an adapter always runs beside its weight).")
    if unknown := [f"{key}={text}" for key, text in left.items() if key not in NUMBERS and text.casefold() not in OFF]:
        refuse(f"--network_args {' '.join(unknown)}")


def _lycoris(job: Job, left: dict[str, str]) -> None:
    options, preset = job.options, left.pop("preset", "full")
    options["method"] = ALGORITHMS[left.pop("algo", "lora").casefold()]
    options["layers"] = PRESETS["attn-mlp" if preset == "full" and left.get("conv_dim") == "0" else preset]
    options.setdefault("conv_alpha", options.get("alpha"))
    if options["method"] == "lora" and truth(left.pop("dora_wd", "no")):
        options["method"] = "dora"
        if not truth(left.pop("wd_on_output", "yes")):
            refuse("--network_args wd_on_output=False")
    if options["method"] == "lokr" and truth(left.pop("full_matrix", "no")):
        options |= {"rank": WHOLE_INNER_RANK, "conv_rank": None}


def optimizer(job: Job) -> None:
    given, options = job.given, job.options
    usual = "adamw"
    if not given["optimizer_type"]:
        if given["use_8bit_adam"]:
            usual = "adamw8bit"
        elif given["use_lion_optimizer"]:
            usual = "lion"
    names = {name: name for name in ("adamw", "adamw8bit", *LIBRARY_DEFAULTS)}
    options["optimizer"] = name = job.one_of("optimizer_type", {"": usual} | names | PAGED)
    arguments = dict(named_value(word, "--optimizer_args") for word in given["optimizer_args"])
    if name == "prodigy" and not {"learning_rate", "unet_lr"} & given.typed.keys():
        options |= {"lr": None, "text_encoder_lr": None}  # the usual default would leave it learning nothing
    if name in LIBRARY_DEFAULTS:
        options["weight_decay"] = arguments.pop("weight_decay", 0.0)
        options["optimizer_arg"] = [f"{key}={value!r}" for key, value in (LIBRARY_DEFAULTS[name] | arguments).items()]
        return
    for key, value in arguments.items():
        try:
            options |= zip(ADAM_ARGUMENTS[key], value if key == "betas" else [value], strict=True)
        except (KeyError, ValueError, TypeError):
            refuse(f"--optimizer_args {key}={value}")
