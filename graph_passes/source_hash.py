"""A digest of all the source that shapes compiled code, for the compile cache's key: ours, and that of extensions."""

import functools
import hashlib
import os
import sys
from pathlib import Path

from opweld.custom_ops.runtime.registration import OPS
from opweld.graph_passes.rewrites import REWRITES


def source_hash() -> str:
    functions = [*(rewrite.match for rewrite in REWRITES), *(f for op in OPS for f in (op.fake, op.formula) if f)]
    packages = {(getattr(each, "func", each).__module__ or "").partition(".")[0] for each in functions}
    return hashlib.sha256(b"".join(map(_digest_of, sorted(packages)))).hexdigest()[:16]


@functools.cache
def _digest_of(name: str) -> bytes:
    """Of a top-level package or module, and the same wherever that is installed."""
    module, digest = sys.modules.get(name), hashlib.sha256()
    for root in getattr(module, "__path__", ()):
        folders = os.walk(root, followlinks=True)  # in a checkout, the source folders are links
        paths = (Path(folder, each) for folder, _, names in folders for each in names if each.endswith(".py"))
        for path in sorted(paths):
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    file = Path(getattr(module, "__file__", None) or "")
    # Code from a notebook has no file, so no other process may reuse what is compiled with it.
    digest.update(file.read_bytes() if file.is_file() else os.urandom(16))
    return digest.digest()
