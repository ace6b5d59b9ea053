"""The only files that are served: a run's pictures, weights and report, and thumbnails that a page has asked for."""

from functools import partial
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, Response

from dreamtune.data.examples import Entry
from dreamtune.data.views import Framing
from dreamtune.files import digest
from dreamtune.web.album import thumbnail
from dreamtune.web.jobs import modified
from dreamtune.web.library import Library
from dreamtune.web.run import Run

KINDS = {".png": "image/png", ".safetensors": "application/octet-stream", ".html": "text/html"}
MOST_THUMBNAILS = 5000


def run_url(run: Run) -> str:
    return f"/runs/{quote(run.name)}"


def file_url(run: Run, path: Path) -> str:
    """The time makes a file that was written anew a new one to the browser."""
    return f"/files/{quote(path.relative_to(run.path.parent).as_posix())}?at={modified(path):.3f}"


class Files:
    def __init__(self, library: Library) -> None:
        self._library, self.router = library, APIRouter()
        self._thumbnails: dict[str, partial[bytes | None]] = {}
        self.router.get("/files/{name}/{path:path}")(self._run_file)
        self.router.get("/thumbnails/{key}")(self._thumbnail)

    def thumbnail_url(self, entry: Entry, framing: Framing) -> str:
        key = digest(entry.name, modified(Path(entry.name)), framing)[:32]
        self._thumbnails.pop(key, None)
        self._thumbnails[key] = partial(thumbnail, entry, framing)
        if len(self._thumbnails) > MOST_THUMBNAILS:
            del self._thumbnails[next(iter(self._thumbnails))]
        return f"/thumbnails/{key}"

    def _thumbnail(self, key: str) -> Response:
        if (draw := self._thumbnails.get(key)) and (content := draw()):
            return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})
        raise HTTPException(404)

    def _run_file(self, name: str, path: str) -> FileResponse:
        # Checked before the disk is: on Windows, merely looking at \\host\share contacts that host.
        plain = path.isprintable() and not {"", ".."} & {*path.split("/")} and not {"\\", ":"} & {*path}
        if plain and (run := self._library.find(name)):
            file = (run.path / path).resolve()
            if file.is_relative_to(run.path.resolve()) and file.suffix in KINDS and file.is_file():
                # A run may have come from someone else, so its report gets none of the page's rights.
                headers = {"Content-Security-Policy": "sandbox"} if file.suffix == ".html" else {}
                return FileResponse(file, media_type=KINDS[file.suffix], headers=headers)
        raise HTTPException(404)
