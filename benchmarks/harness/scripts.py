"""What the command lines of the benchmark scripts share."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch


def parse_with_output(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Adds `--json` and `--device`, and checks them before any time is spent."""
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out")
    arguments = parser.parse_args(argv)
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"cannot write to {arguments.json}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    return arguments


def print_report(description: str | None, default_model: str, report: Callable[[Any], str]) -> None:
    """For a script that measures one model on the GPU."""
    from opweld.hf.models import load_model

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", metavar="MODEL", nargs="?", default=default_model, help="default: %(default)s")
    name = parser.parse_args().model
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    try:
        text = report(load_model(name, torch.device("cuda"), torch.bfloat16))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{name} in bfloat16 on {torch.cuda.get_device_name()}\n\n{text}")
