"""Chooses a folder or a file. A browser's own dialog would not say where it is."""

import os
from functools import partial
from pathlib import Path

import psutil
from nicegui import ui

from dreamtune.data.images import EXTENSIONS
from dreamtune.data.listing import LITTER
from dreamtune.errors import DreamtuneError
from dreamtune.files import user_path
from dreamtune.progress.wording import counted
from dreamtune.web.pages.widgets import FIELD, Problem, Region, box, button, card

MAX_ROWS = 500


class Picker(ui.dialog):
    """A dialog that, awaited, gives the chosen folder or None. Files with one of `suffixes` can be chosen too."""

    def __init__(self, title: str, suffixes: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._suffixes = suffixes
        with self, box("picker"), card(title):
            self._typed = ui.input("Folder").props(FIELD).on("keydown.enter", lambda: self._open(self._path()))
            self._problem = Problem()
            self._listing = Region(self._build)
            with box("line end"):
                button("Cancel", self.close)
                button("Use this folder", self._choose, main=True)
        self.on("before-show", lambda: self._open(self._path()))

    def _path(self) -> Path:
        return user_path((self._typed.value or "").strip('" ') or Path.home()).absolute()

    def _choose(self) -> None:
        if self._open(self._path()):
            self.submit(self._path())

    def _open(self, path: Path) -> bool:
        """Lists a folder, or chooses a file. Returns whether a folder was listed."""
        with self._problem.catching():
            if path.suffix.casefold() in self._suffixes and path.is_file():
                self.submit(path)
            elif not os.path.isdir(path):
                raise DreamtuneError(f"There is no folder {path}.")
            else:
                self._typed.value = str(path)
                self._listing.show(path, *self._list(path))
                return True
        return False

    def _list(self, folder: Path) -> tuple[list[tuple[str, Path]], int]:
        """An icon and a path for each thing that can be chosen in the folder, and how many images it holds."""
        items = [item for item in os.scandir(folder) if not LITTER.fullmatch(item.name)]
        items.sort(key=lambda item: item.name.casefold())
        rows = [("folder", Path(item)) for item in items if item.is_dir()]
        rows += [("description", Path(item)) for item in items if item.name.casefold().endswith(self._suffixes)]
        return rows, sum(os.path.splitext(item.name)[1].casefold() in EXTENSIONS for item in items)

    def _build(self, folder: Path, rows: list[tuple[str, Path]], image_count: int) -> None:
        drives = [disk.mountpoint for disk in psutil.disk_partitions()] if os.name == "nt" else []
        places = {"Up": folder.parent, "Home": Path.home()} | {drive: Path(drive) for drive in drives}
        with box("line"):
            for label, path in places.items():
                button(label, partial(self._open, path)).props("size=sm")
        with ui.list().props("dense").classes("listing"):
            for icon, path in rows[:MAX_ROWS]:
                with ui.item(on_click=partial(self._open, path)).classes("line"):
                    ui.icon(icon)
                    ui.label(path.name)
        if len(rows) > MAX_ROWS:
            ui.label(f"Only the first {MAX_ROWS} are listed. For another, type its name above.").classes("hint")
        if not self._suffixes:
            ui.label(f"{counted(image_count, 'image')} here, not counting subfolders").classes("hint")
