"""Runs of formats 1 to 3, which kept no account of their files. It is drawn up from their names."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamtune.files import file_digest
from dreamtune.files.records import read_record
from dreamtune.formats.names import EMBEDDING_FILE, LORA_FILE, MODEL_FOLDER
from dreamtune.run.folder import REPORT_FILE, SCORES_FILE, SHEET_FILE, RunFolder
from dreamtune.run.written import Entry, Result, Stamp, Written
from dreamtune.settings.file import SETTINGS_FILE
from dreamtune.tensors.unmapped import read_metadata

PUBLISHED_FILE = "published.json"
INDEX = "model_index.json"
PARTS = r"unet|vae|scheduler|(text_encoder|tokenizer)(_2)?|model_index\.json"
PART_FILES = r"(diffusion_pytorch_)?model\.safetensors|\w*config\.json|(vocab|tokenizer|\w*tokens\w*)\.json|merges\.txt"
RESULT_NAMES = r"pytorch_lora_weights\w*\.safetensors|lora_weight\.[\w.]+|checkpoints/last\.ckpt"
STEP_IN_NAME = r"(?:^|checkpoint-|-step|_s|_gs-)(\d+)(?:$|[/._])"


def written_before_ledgers(run: RunFolder) -> Written:
    """What such a run wrote. Nothing, if the folder holds no run."""
    values = run.recorded_settings()
    if not values:
        return Written()
    published = _published(run)
    own = {run.path / name: ["."] for name in (LORA_FILE, EMBEDDING_FILE)}
    own[run.path / MODEL_FOLDER] = _model_files(run.path / MODEL_FOLDER)
    given = {path: names for path, names in published.items() if _is_result(run, path, values)}
    entries = {path: _entry(path, names, _step_of(run, path)) for path, names in published.items()}
    for name in (SETTINGS_FILE, SCORES_FILE, REPORT_FILE, SHEET_FILE, PUBLISHED_FILE):
        entries[run.path / name] = _entry(run.path / name, ["."], None)
    for step, previews in run.previews().items():
        entries |= {file: _entry(file, ["."], step) for file in previews}
    for step in run.checkpoint_steps():
        files = [run.checkpoint(step) / name for name in (LORA_FILE, EMBEDDING_FILE)]
        entries |= {file: _entry(file, ["."], step) for file in files}

    result = _result(run, values)
    for path, names in (own | given).items():
        entries[path] = _entry(path, names, result.step, is_result=True)
    entries = {path: entry for path, entry in entries.items() if entry.files}
    paths = [path for path in given if path in entries]
    copies = [path for path in own if path in entries]
    if paths:
        return Written(entries, replace(result, paths=paths, copies=copies))
    finished = values["steps"] in run.checkpoint_steps()
    return Written(entries, replace(result, paths=copies) if copies or finished else None)


def _result(run: RunFolder, values: dict[str, Any]) -> Result:
    """Which step the result is of, if the run has one."""
    scores = read_record(run.path / SCORES_FILE)
    finished = values["steps"] in run.checkpoint_steps()
    if kept := scores.get("kept"):
        scored = max(row["step"] for row in scores["checkpoints"])
        return Result(kept, "best", values["steps"] if finished else scored)
    step = _header_step(run.path / LORA_FILE) or (values["steps"] if finished else 0)
    return Result(step, "last", step)


def _header_step(file: Path) -> int:
    """The step that a LoRA's header states, or 0."""
    stated = read_metadata(file).get("ss_steps", "")
    return int(stated) if stated.isdecimal() else 0


def _published(run: RunFolder) -> dict[Path, list[str]]:
    """What an old command wrote in its output folder, each path with the files in it."""
    record = {} if run.native else read_record(run.path / PUBLISHED_FILE)
    published: dict[Path, list[str]] = {}
    for name, inside in record.items():
        if INDEX in record and re.fullmatch(PARTS, name):  # the output folder itself is the model
            published.setdefault(run.output, []).extend(Path(name, file).as_posix() for file in inside)
        elif not _is_of_another_run(run, run.output / name):
            published[run.output / name] = inside
    return published


def _is_of_another_run(run: RunFolder, file: Path) -> bool:
    name = read_metadata(file).get("ss_output_name")
    return name is not None and name != run.recorded_settings().get("name")


def _is_result(run: RunFolder, path: Path, values: dict[str, Any]) -> bool:
    pattern = rf"\.|{RESULT_NAMES}|{re.escape(values['name'])}\.\w+|{values['steps']}"
    return bool(re.fullmatch(pattern, path.relative_to(run.output).as_posix()))


def _step_of(run: RunFolder, path: Path) -> int:
    """0 if neither the file's header nor its name says."""
    match = re.search(STEP_IN_NAME, path.relative_to(run.output).as_posix())
    return _header_step(path) or (int(match[1]) if match else 0)


def _model_files(folder: Path) -> list[str]:
    files = [x for x in folder.glob("*/*") if re.fullmatch(PARTS, x.parent.name) and re.fullmatch(PART_FILES, x.name)]
    return [file.relative_to(folder).as_posix() for file in files] + [INDEX]


def _entry(path: Path, names: list[str], step: int | None, *, is_result: bool = False) -> Entry:
    """Returns the entry of these files. Only a result is hashed, as the others may run to a terabyte."""
    stamps = {}
    for name in names:
        if (file := path / name).is_file():
            status = file.stat()
            stamps[name] = Stamp(status.st_size, status.st_mtime_ns, file_digest(file) if is_result else "")
    return Entry(stamps, step, handed_over=is_result)
