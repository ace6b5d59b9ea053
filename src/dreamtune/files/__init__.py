"""Naming, reading, hashing and safely writing files."""

from dreamtune.files.aside import remove_files
from dreamtune.files.config import read_json, read_toml, read_yaml, write_toml
from dreamtune.files.digests import digest, file_digest, note_digest
from dreamtune.files.drafts import remove_drafts
from dreamtune.files.paths import cache_root, may_be_hub_id, user_path
from dreamtune.files.records import check_format
from dreamtune.files.text import read_text
from dreamtune.files.writing import check_writable, naming, replacing, scratch

__all__ = [
    "cache_root",
    "check_format",
    "check_writable",
    "digest",
    "file_digest",
    "may_be_hub_id",
    "naming",
    "note_digest",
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
