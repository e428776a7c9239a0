"""What was pickled in format version 1 opens. The files are never rewritten. `test_kept_cache.py` runs the model."""

import subprocess
import sys
from pathlib import Path

PARTS = Path(__file__).with_name("pickled") / "opweld-v1-parts.pt"

OPEN_WITHOUT_IMPORT = """
import sys
import torch

saved = torch.load(sys.argv[1], weights_only=False)
import opweld

assert len(saved["functions"]) == 28
for name, function in saved["functions"].items():
    assert function is getattr(opweld.flash_attn if name.startswith("flash_attn") else opweld, name), name
assert (type(saved["cache"]), type(saved["head"])) == (opweld.KVCache, opweld.MTPHead)
torch.testing.assert_close(saved["cache"].attend(saved["x"][None, None]), saved["attended"])
torch.testing.assert_close(saved["layer"](saved["x"]), saved["y"])
"""


def test_functions_and_classes_that_have_moved():
    process = subprocess.run([sys.executable, "-c", OPEN_WITHOUT_IMPORT, PARTS], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
