"""Talks to the Hugging Face Hub: tries again when it is busy, and says why when it refuses."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

from dreamtune.errors import DISK_FULL, first_line

T = TypeVar("T")

PAUSES = (1, 2, 4, 8)  # seconds between tries
BUSY = (429, 500, 502, 503, 504)
LOG_IN = "log in with `hf auth login`, or put an access token in the variable HF_TOKEN"


@dataclass(frozen=True)
class Listing:
    """What the Hub says of a model before anything is downloaded."""

    sizes: dict[str, int]  # of each file, in bytes
    checksums: dict[str, str]  # the SHA-256 of the large ones
    licence: str  # its name, or empty if the model states none
    commit: str  # that all this is true of


def list_model(repo: str, revision: str | None) -> Listing:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    # `model_info` never tries again, and `list_repo_tree` keeps trying on a computer that is not connected.
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision or 'main', safe='')}",
        params={"blobs": True},
        headers=build_hf_headers(),
        timeout=20,
        retry_on_exceptions=(),
    )
    hf_raise_for_status(response)
    model = response.json()
    files = {file["rfilename"]: file for file in model.get("siblings", [])}
    card = model.get("cardData") or {}
    licence = card.get("license_name") or card.get("license") or ""
    return Listing(
        sizes={name: file.get("size") or 0 for name, file in files.items()},
        checksums={name: file["lfs"]["sha256"] for name, file in files.items() if file.get("lfs")},
        licence=", ".join(licence) if isinstance(licence, list) else str(licence),
        commit=model.get("sha") or "",
    )


def terms(repo: str, licence: str) -> str:
    """Returns a sentence that names the model's licence, and where to read it."""
    from huggingface_hub import constants

    return f"Its licence is {licence or 'not stated'}; see {constants.ENDPOINT}/{repo}"


def retried(request: Callable[[], T]) -> T:
    """Returns what `request` does, trying again while the server is busy. Some of the library's calls do not."""
    from huggingface_hub.errors import HfHubHTTPError

    for pause in PAUSES:
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code not in BUSY:
                raise
        time.sleep(pause)
    return request()


def explain(error: BaseException, repo: str) -> str:
    """Returns the cause of a failed request and the way on, as sentences."""
    from huggingface_hub import constants, errors

    while error.__cause__ and isinstance(error, errors.LocalEntryNotFoundError | ConnectionError):
        error = error.__cause__  # the libraries wrap the real cause in a guess
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    page = f"{constants.ENDPOINT}/{repo}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"There is no room left in {constants.HF_HOME}. Make some, or set HF_HOME to a folder on another drive."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "Downloads are turned off by the variable HF_HUB_OFFLINE. Remove it."
    if isinstance(error, errors.GatedRepoError) and status == 403:
        return f"It is gated, and your account or its token has no access yet. Accept its terms at {page}"
    if isinstance(error, errors.GatedRepoError):
        return f"It is gated. Accept its terms at {page} and then {LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The Hub shows nothing of that name. Check the spelling. If it is private, {LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no such branch, tag or commit. Check --revision against {page}"
    if status == 401:
        return f"Your access token is missing, wrong or expired. To give a new one, {LOG_IN}."
    if status == 403:
        return f"The Hub or a proxy forbids this (error 403). If your access token allows too little, {LOG_IN}."
    if status == 429:
        return f"The Hub is limiting your requests. Repeat the command in a few minutes. For a higher limit, {LOG_IN}."
    if status in BUSY:
        return f"The Hub is out of order (error {status}). Repeat the command later."
    # By name, as the library's versions differ in the HTTP client whose class this is.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return f"{constants.ENDPOINT} cannot be reached ({first_line(error)}). Check your connection and try again."
    return first_line(error)
