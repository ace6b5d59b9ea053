"""What the benchmarks share: their parser, their tables and their environment."""

import argparse
import os
from pathlib import Path


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser whose help shows the description with its lines as they are."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_header(*titles: str) -> None:
    """Starts a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def offline_environment(folder: Path) -> dict[str, str]:
    """This process's environment, with dreamtune's cache inside the folder and the Hub switched off."""
    return os.environ | {"DREAMTUNE_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
