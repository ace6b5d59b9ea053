"""mindone's ports of diffusers' four text-to-image scripts."""

from dataclasses import replace
from functools import partial

import yaml

from dreamtune.dropin.diffusers import scripts as diffusers
from dreamtune.dropin.draft import Draft
from dreamtune.dropin.flags import Flag, needless, with_defaults, without
from dreamtune.dropin.tool import Tool
from dreamtune.run.layout import Layout

ADDED_FLAGS = {
    "distributed": Flag(),
    **needless("the step reads from a cache already", None, "enable_mindspore_data_sink"),
}
REMOVED_FLAGS = ("rank", "image_interpolation_mode", "tracker_project_name", "local_rank")


def _translate(draft: Draft, original: Tool) -> Layout:
    layout = original.translate(draft)
    if "sdxl" not in original.script and "sample_prompt" in draft.options:
        draft.options["sample_first"] = True
    if "log_dir" in draft.options:
        draft.options["log_dir"] = layout.root / draft.args["logging_dir"]
    return replace(
        layout,
        loss_name="train/loss",
        texts={"logs/hparams.yml": yaml.safe_dump(draft.args.shareable())},
        preview="logs/validation/epoch{epochs}/{index:04d}.jpg",
    )


def _port(original: Tool) -> Tool:
    flags = without(with_defaults(original.flags, mixed_precision="no"), *REMOVED_FLAGS) | ADDED_FLAGS
    if "rank" in original.flags:
        flags["lora_rank"] = original.flags["rank"]
    return replace(original, name="mindone", flags=flags, translate=partial(_translate, original=original))


TOOLS = [_port(tool) for tool in diffusers.TOOLS if "text_to_image" in tool.script]
