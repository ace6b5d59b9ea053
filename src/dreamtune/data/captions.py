"""Captions from side-car text files and from metadata tables."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.files import read_json, read_text
from dreamtune.files.text import MAX_TEXT_BYTES
from dreamtune.settings import Concept

Row = dict[str, Any]

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
FILE_COLUMN = "file_name"
FILE_COLUMNS = (FILE_COLUMN, "filename", "file", "image", "path")
CAPTION_COLUMNS = ("text", "caption", "prompt", "txt")
MOST_TITLE_LINES = 100


def as_captions(value: Any) -> tuple[str, ...]:
    """One line of text for each alternative. A missing value is an empty caption."""
    values = value if isinstance(value, list) else [value]
    return tuple(" ".join(str("" if text is None else text).split()) for text in values)


def find_column(columns: Iterable[str], wanted: Sequence[str]) -> str | None:
    by_plain_name = {str(column).strip().casefold().replace(" ", "_"): column for column in columns}
    names = (name.casefold().replace(" ", "_") for name in wanted)
    return next((by_plain_name[name] for name in names if name in by_plain_name), None)


def caption_column(source: object, columns: Sequence[str], chosen: str | None) -> str:
    column = find_column(columns, [chosen] if chosen else CAPTION_COLUMNS)
    if column is None:
        raise DreamtuneError(
            f"{source} has no column named {chosen or ' or '.join(CAPTION_COLUMNS)}. It has: {', '.join(columns)}. "
            "Choose one with --caption-column, or train on --prompt alone with --ignore-captions."
        )
    return column


def read_table(path: Path, concept: Concept) -> list[tuple[str, tuple[str, ...]]]:
    """The file name and the captions in each row."""
    if path.suffix.casefold() not in READERS:
        raise DreamtuneError(f"{path} must be one of these kinds of table: {', '.join(READERS)}.")
    # "image" is what the datasets library makes of the file column, and old commands name it so.
    file_columns = FILE_COLUMNS if concept.image_column in (None, "image") else (concept.image_column or "",)
    rows = READERS[path.suffix.casefold()](path, file_columns)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    names = find_column(columns, file_columns)
    if names is None:
        has = f" It has: {', '.join(columns)}." if columns else ""
        raise DreamtuneError(
            f"{path} needs a column named {FILE_COLUMN}, or --image-column, and a row for each image.{has}"
        )
    texts = caption_column(path, columns, concept.caption_column)
    for row in rows:
        if not row.get(names) or texts not in row:
            raise DreamtuneError(f"{path} has a row without its {names} or its {texts}: {str(row)[:200]}")
    return [(str(row[names]).strip(), as_captions(row[texts])) for row in rows]


def _lines(path: Path) -> list[str]:
    """Not splitlines(), which also breaks at separators that a caption may hold. Joined files have inner BOMs."""
    return list(io.StringIO(read_text(path).replace("\ufeff", ""), newline=None))


def _jsonl_rows(path: Path, file_columns: Sequence[str]) -> list[Row]:
    rows = []
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            rows.append(dict(json.loads(line).items()))
        except (ValueError, AttributeError, RecursionError) as error:
            example = '{"file_name": "a.jpg", "text": "a dog"}'
            raise DreamtuneError(f"{path}, line {number}: each line must be a JSON object such as {example}") from error
    return rows


def _csv_rows(path: Path, file_columns: Sequence[str]) -> list[Row]:
    """The header is the first row that names the file column, and it shows which delimiter is in use."""
    lines = _lines(path)
    for delimiter in ",;\t|":
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        for start, line in enumerate(lines[:MOST_TITLE_LINES]):
            header = next(parse([line[: csv.field_size_limit()]]), [])
            if len(header) > 1 and find_column(header, file_columns):
                reader = parse(lines[start + 1 :], strict=True)  # or an unclosed quote would swallow the later rows
                try:
                    return [_csv_row(header, row) for row in reader if "".join(row).strip() and row != header]
                except csv.Error as error:
                    raise DreamtuneError(f"{path}, line {start + 1 + reader.line_num}: {error}") from error
    return []


def _csv_row(header: list[str], row: list[str]) -> Row:
    if any(cell.strip() for cell in row[len(header) :]):
        raise csv.Error('more cells than the header has. Put a caption that holds commas in "double quotes".')
    return dict(zip(header, row, strict=False))


def _json_rows(path: Path, file_columns: Sequence[str]) -> list[Row]:
    content = read_json(path, MAX_TEXT_BYTES)
    if not isinstance(content, dict) or not all(isinstance(text, str | list) for text in content.values()):
        raise DreamtuneError(f'{path} must give a caption for each file name: {{"a.jpg": "a dog"}}')
    return [{FILE_COLUMN: name, "text": text} for name, text in content.items()]


def _parquet_rows(path: Path, file_columns: Sequence[str]) -> list[Row]:
    from pyarrow import ArrowException, parquet

    try:
        return list(parquet.read_table(path).to_pylist())
    except ArrowException as error:
        raise DreamtuneError(f"{path} cannot be read: {first_line(error)}") from error


READERS: dict[str, Callable[[Path, Sequence[str]], list[Row]]] = {
    ".jsonl": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".parquet": _parquet_rows,
}
