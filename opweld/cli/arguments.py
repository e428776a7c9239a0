"""Argument types and help texts that several commands share."""

import argparse
from pathlib import Path
from typing import TypeAlias

from opweld.hf.configurations import CONFIGURATIONS

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

MODEL_HELP = f"a hub name, a folder, or one of these configurations with random weights: {', '.join(CONFIGURATIONS)}"


def add_count(parser: argparse.ArgumentParser, option: str, meaning: str, default: int | None = None) -> None:
    """An option that takes a positive whole number."""
    meaning += "" if default is None else f" (default: {default})"
    parser.add_argument(option, type=_positive_int, default=default, metavar="N", help=meaning)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def output_file(text: str) -> Path:
    """A path that can be written, checked now so that a long run does not end in a typo."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path
