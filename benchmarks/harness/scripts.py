"""The command line of the scripts that measure one model on the GPU."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from opweld.hf.models import load_model


def print_report(description: str | None, default_model: str, report: Callable[[Any], str]) -> None:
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
