"""The ops. Importing this package registers all of them under `torch.ops.opweld`."""

import importlib
import pkgutil

FAMILIES = tuple(
    folder.name
    for folder in pkgutil.iter_modules(__path__, f"{__name__}.")
    if folder.ispkg and folder.name != f"{__name__}.runtime"
)

for _family in FAMILIES:
    importlib.import_module(f"{_family}.ops")
