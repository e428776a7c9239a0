"""Softmax and the norms on rows that are too wide for one program."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import opweld
from opweld.custom_ops.cases import CASES
from opweld.custom_ops.runtime.launch import intercepted_launches
from opweld.testing.accuracy import assert_meets_contract
from tests.custom_ops.comparing import assert_same


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_the_widest_row_is_right_and_is_shared_out(name, randn):
    width = 262_144
    x, weight, bias = randn(3, width, grad=False)
    x = (x + torch.linspace(-20, 30, width, device=x.device))[None]
    ours, torchs = {
        "softmax": (lambda x, w: opweld.softmax(x * w), lambda x, w: (x * w).softmax(-1)),
        "rms_norm": (partial(opweld.rms_norm, eps=1e-6), lambda x, w: F.rms_norm(x, (width,), w, 1e-6)),
        "layer_norm": (
            lambda x, w: opweld.layer_norm(x, width, w, bias),
            lambda x, w: F.layer_norm(x, (width,), w, bias.double()),
        ),
    }[name]
    launches = []
    with intercepted_launches(lambda launch: (launches.append(launch), launch.run())):
        assert_same(ours, lambda x, w: torchs(x.double(), w.double()).float(), x, weight)
    assert min(launch.programs for launch in launches if "x" in launch.arguments) >= 64


def test_a_wide_norms_statistics_merge_in_several_steps(randn):
    arguments = {"x": 5 + randn(2, 16400, grad=False), "normalized_shape": (16400,)}
    with mock.patch("opweld.custom_ops.layers.norm.config.BLOCK_CHUNKS", 2):
        assert_meets_contract(CASES["layer_norm"], arguments)
