"""The ops. Importing this package registers all of them under `torch.ops.opweld`."""

import importlib
from pathlib import Path

_ROOT = Path(__file__).parent
FAMILIES = tuple(".".join((__name__, *ops.parent.relative_to(_ROOT).parts)) for ops in sorted(_ROOT.rglob("ops.py")))

for _family in FAMILIES:
    importlib.import_module(f"{_family}.ops")
