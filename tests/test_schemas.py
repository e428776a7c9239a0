"""Programs and exported graphs name the ops' schemas, which may only grow, by last arguments with defaults."""

from pathlib import Path

import pytest
import torch

import opweld

pytestmark = pytest.mark.no_device

PINNED = Path(__file__).with_name("schemas.txt").read_text("utf-8").splitlines()


def test_the_schemas_are_those_that_are_pinned():
    """If this fails for a new op, or for a new argument at the end that has a default, add it to `schemas.txt`."""
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{opweld.__name__}::"))
    assert [str(getattr(torch.ops.opweld, name.partition("::")[2]).default._schema) for name in names] == PINNED
