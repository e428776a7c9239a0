"""Decides how much of a program's result eager pins down."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.graph_passes.harness import assert_close, observe


class Unspecified(Exception):
    """torch allows the program more than one result."""


class Referee(TorchFunctionMode):
    """Watches an eager call for near ties, writes whose indices repeat or stray, and what backends differ on."""

    def __init__(self, precision):
        super().__init__()
        self.margin = 4 * torch.finfo(precision).eps

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        result = func(*args, **(kwargs or {}))
        if name == "topk":
            for axis in (-1, 0) if result.values.shape[:-1] != given[0].shape[:-1] else (-1,):
                # NaN ranks first. In float64 there is room for it above infinity.
                ranks = given[0].detach().double().nan_to_num(2e300, 1e300, -1e300)
                best = ranks.sort(axis, descending=True).values.movedim(axis, 0)[: given[1] + 1]
                if (best[:-1] - best[1:] <= self.margin * best[1:].abs()).any():
                    raise Unspecified
        elif name.startswith(("index_copy", "index_put")):
            (index, *_) = [leaf for leaf in tree_leaves(given[1:]) if torch.is_tensor(leaf)]
            if (index % result.shape[0] if "put" in name else index).unique().numel() < index.numel():
                raise Unspecified
        elif "grouped_mm" in name and (given[2][-1] != len(given[0]) or given[2].diff().lt(0).any()):
            raise Unspecified
        elif name == "scaled_dot_product_attention" and (is_zero := (result == 0).all(-1)).any():
            # The CPU's kernel takes a row of NaN scores for a masked one, if it is shorter than that CPU's vectors.
            with sdpa_kernel(SDPBackend.MATH), torch.random.fork_rng([result.device] if result.is_cuda else []):
                if func(*args, **(kwargs or {}))[is_zero].isnan().all(-1).any():
                    raise Unspecified
        # Some backends multiply the padding by the weights, and some skip it.
        if name == "conv1d" and not given[1].isfinite().all():
            raise Unspecified
        return result


def with_floats(arguments, change):
    return [change(x.detach()).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments]


def is_defined(program, arguments, precision):
    """Whether eager gives one finite result, that its rounding does not swamp.

    On the CPU, since a bad index would end a GPU's context.
    """
    try:
        with Referee(precision):
            seen = observe(program, arguments)
        for rough, fine in zip(seen, observe(program, with_floats(arguments, torch.Tensor.float)), strict=True):
            assert_close(rough, [ours.to(eagers.dtype) for ours, eagers in zip(fine, rough, strict=True)], precision)
    except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError, Unspecified):
        return False
    return all(tensor.isfinite().all() for tensor in (*seen[0], *seen[2]))


def opinions(program, arguments, precision):
    """What eager gives as it stands, in float32, and in float32 from inputs that are a rounding away.

    Another order of operations may differ from eager by as much as these do from each other.
    """
    generator, eps = torch.Generator().manual_seed(2), torch.finfo(precision).eps

    def nudged(x):
        return x.float() * (1 + eps * torch.randn(x.shape, generator=generator).to(x.device))

    with Referee(precision):
        variants = [arguments, *(with_floats(arguments, change) for change in (torch.Tensor.float, nudged, nudged))]
        return [observe(program, variant) for variant in variants]
