"""`opweld ops`: list the ops."""

import argparse

from opweld.cli.arguments import Commands


def add_parser(commands: Commands) -> None:
    commands.add_parser("ops", help="list the ops under torch.ops.opweld").set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.custom_ops.cases import CASES

    print("\n\n".join(f"{case.op._schema}\n    {case.summary}" for case in CASES.values()))
    return 0
