"""Lets pickles of format version 1 open, which name a function or a class by the module that defined it then."""

import sys

_MOVED = {
    "delta_rule": "functional.delta_rule",
    "infer_attention.function": "functional.infer_attention.function",
    "kv_cache": "functional.kv_cache",
    "marlin": "functional.marlin",
    "primitives": "functional.primitives",
    "products": "functional.products",
    "speculation.mtp": "hf.speculative.mtp",
}


def register_moved_modules() -> None:
    """Unpickling imports a name's parents first, and looks in `sys.modules` before it looks for a file."""
    for then, now in _MOVED.items():
        while then:
            sys.modules[f"opweld.{then}"] = sys.modules[f"opweld.{now}"]
            then, now = then.rpartition(".")[0], now.rpartition(".")[0]
