"""Puts a result on the Hugging Face Hub, with a model card."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml
from huggingface_hub import CommitOperationAdd, HfApi

from dreamtune.errors import DreamtuneError
from dreamtune.formats.names import EMBEDDING_FILE
from dreamtune.hub import requests as hub
from dreamtune.models.source import INDEX
from dreamtune.run.plan import Plan
from dreamtune.run.summary import METHODS

T = TypeVar("T")


class Upload:
    def __init__(self, plan: Plan, name: str, token: str | None) -> None:
        """Makes the repository at once, so that a bad token is found before training and not after."""
        self._plan, self._hub = plan, HfApi(token=token)
        self._repo = _request(
            lambda: self._hub.create_repo(name, private=not plan.settings.public, exist_ok=True).repo_id,
            name,
            f"Cannot make {name} on the Hub.",
        )

    def send(self, results: list[Path]) -> str:
        """Only the results go up: no checkpoint, log, preview or training image. Returns the repository's id."""
        files: dict[str, Path] = {}
        for result in results:
            if result.is_dir():
                parts = [result / part for part in (*self._plan.source.parts, "scheduler")]
                inside = [result / INDEX, *(path for part in parts for path in part.iterdir())]
                files |= {path.relative_to(result).as_posix(): path for path in inside}
            else:
                files[result.name] = result
        failure = f"The result is safe in {results[0]}, but it was not uploaded. Repeating the command tries again."
        _request(lambda: self._commit(files, results[0]), self._repo, failure)
        return self._repo

    def _commit(self, files: dict[str, Path], result: Path) -> None:
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        # An existing card is the user's own writing.
        if not self._hub.file_exists(self._repo, "README.md"):
            additions.append(CommitOperationAdd("README.md", self._card(result).encode()))
        self._hub.create_commit(self._repo, additions, commit_message="Upload the fine-tuned weights")

    def _card(self, result: Path) -> str:
        settings, base = self._plan.settings, self._plan.source.hub_id
        prompts = [framed.concept.prompt for framed in self._plan.framed_datasets if framed.concept.prompt]
        kinds = ["lora"] * settings.has_adapter + ["textual_inversion"] * bool(settings.token)
        header = {
            "base_model": base,
            "library_name": "diffusers",
            "pipeline_tag": "text-to-image",
            "instance_prompt": next(iter(prompts), None),
            "tags": ["text-to-image", "diffusers", "dreamtune", *kinds],
        }
        what = "fine-tune of" if settings.method == "full" else f"{METHODS.get(settings.method, 'learnt token')} for"
        return (
            f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---\n\n# {self._repo}\n\n"
            f"A {what} {base or 'a local model'}, trained with dreamtune for {settings.steps:,} steps at "
            f"{settings.resolution} px. The base model's licence applies.\n\n"
        ) + "".join(f"    {line}\n" for line in self._usage(result, prompts))

    def _usage(self, result: Path, prompts: list[str]) -> list[str]:
        settings, base = self._plan.settings, self._plan.source.hub_id or "the base model"
        if settings.method in ("dora", "lokr") or settings.token:  # diffusers reads these in part, or in several steps
            files = [f"--lora {result.name}"] * settings.has_adapter
            files += [f"--embedding {EMBEDDING_FILE}"] * bool(settings.token)
            return [f'dreamtune sample "{base}" {" ".join(files)} --prompt "..."']
        code = ["from diffusers import DiffusionPipeline", ""]
        if settings.method == "full":
            code.append(f"pipeline = DiffusionPipeline.from_pretrained({self._repo!r})")
        else:
            code.append(f"pipeline = DiffusionPipeline.from_pretrained({base!r})")
            code.append(f"pipeline.load_lora_weights({self._repo!r}, weight_name={result.name!r})")
        return code + [f"image = pipeline({prompt!r}).images[0]" for prompt in prompts]


def _request(request: Callable[[], T], repo: str, failure: str) -> T:
    try:
        return hub.retried(request)
    except Exception as error:  # HTTP, connection and offline-mode errors share no base class
        raise DreamtuneError(f"{failure} {hub.explain(error, repo)}") from error
