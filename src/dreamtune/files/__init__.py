"""Naming, reading, hashing and safely writing files."""

from dreamtune.files.digests import digest, file_digest
from dreamtune.files.paths import cache_root, may_be_hub_id, user_path
from dreamtune.files.reading import check_format, read_json, read_text, read_toml, read_yaml
from dreamtune.files.writing import (
    check_writable,
    naming,
    remove_drafts,
    remove_files,
    replacing,
    scratch,
    write_toml,
)

__all__ = [
    "cache_root",
    "check_format",
    "check_writable",
    "digest",
    "file_digest",
    "may_be_hub_id",
    "naming",
    "read_json",
    "read_text",
    "read_toml",
    "read_yaml",
    "remove_drafts",
    "remove_files",
    "replacing",
    "scratch",
    "user_path",
    "write_toml",
]
