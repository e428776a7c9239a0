"""The `opweld` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

import argparse
import sys
from collections.abc import Sequence

from opweld.cli import bench, demo, explain, generate, ops, serve, verify

_EXTRA_OF_PACKAGE = {"transformers": "hf", "numpy": "hf", "matplotlib": "bench"}
_EXTRA_OF_PACKAGE |= dict.fromkeys(("fastapi", "openai", "uvicorn"), "serve")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="opweld", description="Triton kernels, swapped into unmodified models.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, generate, serve, explain, ops, verify, bench):
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_OF_PACKAGE:
            raise
        message = f"this needs {error.name}: install it, or opweld's extra [{_EXTRA_OF_PACKAGE[error.name]}]"
    except (ValueError, OSError) as error:
        message = str(error).strip().partition("\n")[0]
    except KeyboardInterrupt:
        return 130
    print(f"opweld: error: {message}", file=sys.stderr)
    return 2
