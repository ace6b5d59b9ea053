"""Text as Notepad and PowerShell save it, and names as Linux allows them."""

import re
from pathlib import Path

import webencodings

from dreamtune.errors import DreamtuneError

MB = 10**6
MAX_TEXT_BYTES = 1000 * MB
SURROGATE = re.compile(r"[\ud800-\udfff]")  # how Python keeps a byte that it could not decode


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns the file's text, decoded as UTF-8 or as its byte-order mark declares."""
    if path.stat().st_size > max_bytes:
        raise DreamtuneError(f"{path} is larger than {max_bytes / MB:g} MB, the limit for such a file.")
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
        if "\0" in text:
            raise UnicodeError
    except UnicodeError as error:
        raise DreamtuneError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    return text


def check_utf8(what: str, text: str) -> None:
    """Refuses text that holds undecodable bytes. Linux allows them in a name; TOML and the tokenizers do not."""
    if SURROGATE.search(text):
        shown = SURROGATE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)
        advice = "It may be in an old encoding such as Latin-1. Rename or retype it."
        raise DreamtuneError(f"{what} is not valid UTF-8: {shown}. {advice}")
