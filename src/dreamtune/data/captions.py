"""Captions as lines of text, and the metadata tables that hold them."""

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

TableRow = dict[str, Any]

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
FILE_COLUMN = "file_name"
FILE_COLUMNS = (FILE_COLUMN, "filename", "file", "image", "path")
CAPTION_COLUMNS = ("text", "caption", "prompt", "txt")
MAX_TITLE_LINES = 100


def as_captions(value: Any) -> tuple[str, ...]:
    """Returns one line of text for each alternative. A missing value is an empty caption."""
    values = value if isinstance(value, list) else [value]
    return tuple(" ".join(str("" if text is None else text).split()) for text in values)


def find_column(columns: Iterable[str], candidates: Sequence[str]) -> str | None:
    """Returns the column of the first candidate that is there, whatever its case and spaces."""
    by_plain_name = {str(column).strip().casefold().replace(" ", "_"): column for column in columns}
    names = (name.casefold().replace(" ", "_") for name in candidates)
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
    """Returns the file name and the captions of each row."""
    read_rows = READERS.get(path.suffix.casefold())
    if not read_rows:
        raise DreamtuneError(f"{path} must be one of these kinds of table: {', '.join(READERS)}.")
    file_columns: Sequence[str] = FILE_COLUMNS
    # "image" is what the datasets library makes of the file column, and old commands name it so.
    if concept.image_column is not None and concept.image_column != "image":
        file_columns = [concept.image_column]
    rows = read_rows(path, file_columns)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    file_column = find_column(columns, file_columns)
    if file_column is None:
        has = f" It has: {', '.join(columns)}." if columns else ""
        raise DreamtuneError(
            f"{path} needs a column named {FILE_COLUMN}, or --image-column, and a row for each image.{has}"
        )
    text_column = caption_column(path, columns, concept.caption_column)
    for row in rows:
        if not row.get(file_column) or text_column not in row:
            raise DreamtuneError(f"{path} has a row without its {file_column} or its {text_column}: {str(row)[:200]}")
    return [(str(row[file_column]).strip(), as_captions(row[text_column])) for row in rows]


def _lines(path: Path) -> list[str]:
    """Returns the file's lines, without the byte-order marks that joined files have inside."""
    # Not splitlines(), which also breaks at separators that a caption may hold.
    return list(io.StringIO(read_text(path).replace("\ufeff", ""), newline=None))


def _jsonl_rows(path: Path, file_columns: Sequence[str]) -> list[TableRow]:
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


def _csv_rows(path: Path, file_columns: Sequence[str]) -> list[TableRow]:
    """Returns the rows below the header: the first line that names the file column, under any usual delimiter."""
    lines = _lines(path)
    for delimiter in ",;\t|":
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        for start, line in enumerate(lines[:MAX_TITLE_LINES]):
            header = next(parse([line[: csv.field_size_limit()]]), [])
            if len(header) > 1 and find_column(header, file_columns):
                reader = parse(lines[start + 1 :], strict=True)  # or an unclosed quote would swallow the later rows
                try:
                    return [_csv_row(header, row) for row in reader if "".join(row).strip() and row != header]
                except csv.Error as error:
                    raise DreamtuneError(f"{path}, line {start + 1 + reader.line_num}: {error}") from error
    return []


def _csv_row(header: list[str], row: list[str]) -> TableRow:
    if any(cell.strip() for cell in row[len(header) :]):
        raise csv.Error('more cells than the header has. Put a caption that holds commas in "double quotes".')
    return dict(zip(header, row, strict=False))


def _json_rows(path: Path, file_columns: Sequence[str]) -> list[TableRow]:
    content = read_json(path, MAX_TEXT_BYTES)
    if not isinstance(content, dict) or not all(isinstance(text, str | list) for text in content.values()):
        raise DreamtuneError(f'{path} must give a caption for each file name: {{"a.jpg": "a dog"}}')
    return [{FILE_COLUMN: name, "text": text} for name, text in content.items()]


def _parquet_rows(path: Path, file_columns: Sequence[str]) -> list[TableRow]:
    from pyarrow import ArrowException, parquet

    try:
        return list(parquet.read_table(path).to_pylist())
    except ArrowException as error:
        raise DreamtuneError(f"{path} cannot be read: {first_line(error)}") from error


READERS: dict[str, Callable[[Path, Sequence[str]], list[TableRow]]] = {
    ".jsonl": _jsonl_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".parquet": _parquet_rows,
}
