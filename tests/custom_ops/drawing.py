"""Hypothesis's side of the table of cases."""

import os
import zlib
from unittest import mock

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

# Multiplies the number of examples, for a longer hunt than CI has time for.
EFFORT = float(os.environ.get("OPWELD_TEST_EFFORT", 1))


class HypothesisDraw:
    def __init__(self, data, dtype, device):
        self.data, self.dtype, self.device = data, dtype, device
        self.generator = torch.Generator().manual_seed(self.integer(0, 2**16))
        # Half the calls are wholly regular, or hardly any would reach the paths that need every operand aligned.
        self.regular = self.choice(True, False)

    def choice(self, *options):
        return options[self.data.draw(st.sampled_from(range(len(options))))]

    def integer(self, lowest, highest):
        return self.data.draw(st.integers(lowest, highest))

    def floats(self, shape, dtype=None, scale=1.0):
        return self.lay_out((torch.randn(shape, generator=self.generator) * scale).to(dtype or self.dtype))

    def integers(self, shape, lowest, highest):
        dtype = self.choice(torch.int64, torch.int32)
        return self.lay_out(torch.randint(lowest, highest + 1, shape, generator=self.generator, dtype=dtype))

    def lay_out(self, values):
        layouts = (
            ("contiguous", "swapped") if self.regular else ("contiguous", "padded", "offset", "stepped", "reversed")
        )
        return with_layout(values.to(self.device), self.choice(*layouts))


def with_layout(values, layout):
    """The same values with other strides. Gaps hold NaN, so that reading one shows."""
    if layout == "contiguous" or values.dim() == 0:
        return values.contiguous()
    if layout == "swapped":
        return values.transpose(1, 2).contiguous().transpose(1, 2) if values.dim() == 4 else values.contiguous()
    if layout == "reversed":
        order = list(reversed(range(values.dim())))
        return values.permute(order).contiguous().permute(order)
    width = values.shape[-1]
    wider, columns = {
        "padded": (width + 16, slice(width)),
        "offset": (width + 1, slice(1, None)),
        "stepped": (2 * width, slice(None, None, 2)),
    }[layout]
    storage = values.new_full((*values.shape[:-1], wider), torch.nan if values.is_floating_point() else 1)
    return storage[..., columns].copy_(values)


def for_samples(case, dtype, device, examples, check, salt=""):
    """Call `check(arguments, draw)` on drawn arguments. The seed is fixed, and differs from test to test."""

    @hypothesis.seed(zlib.crc32(f"{case.name} {dtype} {salt}".encode()))
    @hypothesis.settings(
        max_examples=max(round(examples * EFFORT), 2),
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        # On a GPU each step of shrinking would compile kernels.
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * bool(os.environ.get("OPWELD_TEST_SHRINK")),
        report_multiple_bugs=False,
    )
    @hypothesis.given(st.data())
    def run(data):
        draw = HypothesisDraw(data, dtype, device)
        arguments = case.sample(draw)
        try:
            check(arguments, draw)
        except Exception as error:
            error.add_note(f"{case.name}({describe(arguments)})")
            raise

    # Hypothesis also draws the literals of whichever local modules are loaded, so a seed alone fixes nothing.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        run()


def describe(arguments):
    return ", ".join(
        f"{name}={value.dtype}{list(value.shape)}/{list(value.stride())}"
        if torch.is_tensor(value)
        else f"{name}={value}"
        for name, value in arguments.items()
    )
