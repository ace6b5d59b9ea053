"""Puts a result on the Hugging Face Hub, with a model card."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, HfApi

from dreamtune.errors import DreamtuneError
from dreamtune.hub import requests as hub
from dreamtune.hub.repository import INDEX, MODULAR_INDEX
from dreamtune.run.model_card import ModelCard
from dreamtune.run.plan import Plan

T = TypeVar("T")


class Upload:
    def __init__(self, plan: Plan, name: str, token: str | None) -> None:
        """Makes the repository at once, so that a bad token is found before training and not after."""
        self._plan = plan
        self._hub = HfApi(token=token)
        self._repo = _request(
            lambda: self._hub.create_repo(name, private=not plan.settings.public, exist_ok=True).repo_id,
            name,
            f"Cannot make {name} on the Hub.",
        )

    def send(self, results: list[Path]) -> str:
        """Uploads the results, and no checkpoint, log, preview or training image. Returns the repository's id."""
        files: dict[str, Path] = {}
        for result in results:
            if result.is_dir():
                parts = [result / part for part in (*self._plan.source.parts, "scheduler")]
                inside = [result / INDEX, *(path for part in parts for path in part.iterdir())]
                if self._plan.source.family.is_modular:
                    inside.append(result / MODULAR_INDEX)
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
        plan = self._plan
        prompts = [framed.concept.prompt for framed in plan.framed_datasets if framed.concept.prompt]
        source = plan.source
        return ModelCard(
            self._repo, result, plan.settings, source.family, source.hub_id, prompts, source.sampling
        ).text()


def _request(request: Callable[[], T], repo: str, failure: str) -> T:
    try:
        return hub.retried(request)
    except Exception as error:  # HTTP, connection and offline-mode errors share no base class
        raise DreamtuneError(f"{failure} {hub.explain(error, repo)}") from error
