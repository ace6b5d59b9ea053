"""The one error that users see, and the wording that messages share."""

from collections.abc import Sequence


class DreamtuneError(Exception):
    """Something the user can put right. The message says what, and is shown without a traceback."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 20) -> str:
    """Indented lines to follow a message that ends in a colon."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
