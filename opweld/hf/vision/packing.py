"""Lays a batch of images end to end for a layer. One graph then serves any number of them, padded or not."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opweld.hf.encoder.twin_internals import for_probing, with_attention
from opweld.hf.vision import attention
from opweld.hf.vision.attention import Sequences, Unfit

Arguments = dict[str, Any]

MASK = "attention_mask"

_PROBED_IMAGES, _PROBED_PATCHES = 2, 8
_LEAST_TOLERANCE = 1e-4


def by_name(layer: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """The hidden states come first."""
    names = _parameters_of(type(layer).forward)
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or not names or not isinstance(given.get(names[0]), Tensor):
        raise Unfit("it does not take its hidden states first, and its other arguments by name")
    return {names[0]: given[names[0]]} | ({MASK: None} if MASK in names else {}) | given


@functools.cache
def _parameters_of(method: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(method).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def each_tensor(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(each_tensor(item, change) for item in value)
    if type(value) is dict:
        return {name: each_tensor(item, change) for name, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def sequences_of(mask: Any, hidden: Tensor) -> Sequences:
    """Each image is two sequences. All its queries see its real keys, and none sees the padded ones."""
    images, patches, _ = hidden.shape
    starts = torch.arange(0, (images + 1) * patches, patches, dtype=torch.int32, device=hidden.device)
    cu_seqlens_q = starts.repeat_interleave(2)[1:].clone()
    cu_seqlens_k = cu_seqlens_q.clone()
    if mask is not None:
        cu_seqlens_k[1::2] = starts[:-1] + _real_patches(mask, images, patches)
    return Sequences(cu_seqlens_q, cu_seqlens_k)


def _real_patches(mask: Any, images: int, patches: int) -> Tensor:
    if isinstance(mask, Tensor) and mask.dim() == 4 and (len(mask), mask.shape[3]) == (images, patches):
        counts = (mask[:, 0, 0] == 0 if mask.is_floating_point() else mask[:, 0, 0]).sum(1)
        expected = torch.arange(patches, device=mask.device) < counts[:, None, None, None]
        if mask.is_floating_point():
            agrees = torch.where(expected, mask == 0, mask <= torch.finfo(mask.dtype).min)
        else:
            agrees = mask == expected
        if agrees.all() & counts.all():
            return counts
    raise Unfit("its mask hides more than the padding at the end of each image")


def packed(arguments: Arguments, sequences: Sequences) -> Arguments:
    grid = next(iter(arguments.values())).shape[:2]

    def pack(tensor: Tensor) -> Tensor:
        if tensor.shape[:2] != grid:
            raise Unfit("it takes a tensor that has no row for each patch")
        return tensor.flatten(0, 1)[None]

    return each_tensor(arguments | {MASK: None}, pack) | {MASK: sequences}


def unpacked(output: Any, hidden: Tensor) -> Any:
    """`hidden` is the batch that the layer was given."""
    return each_tensor(output, lambda tensor: tensor[0].unflatten(0, hidden.shape[:2]))


def obstacle_to_packing(layer: nn.Module, arguments: Arguments) -> str | None:
    """Tries the layer on a few of these `packed` patches, as two images.

    With attention held fixed, packing must change no bit. The layer's own attention must then agree with that one.
    """
    configs = (vars(module).get("config") for module in layer.modules())
    if any(getattr(each, "_attn_implementation", "sdpa") not in attention.REPLACES for each in configs):
        return "its attention is not one of transformers' own"
    hidden, count = next(iter(arguments.values())), _PROBED_IMAGES * _PROBED_PATCHES
    picked = torch.arange(count, device=hidden.device) % hidden.shape[1]
    flat = each_tensor(arguments, lambda tensor: tensor[:, picked])
    batch = each_tensor(flat, lambda tensor: tensor[0].unflatten(0, (_PROBED_IMAGES, -1)))
    twin, fixed = for_probing(layer, with_attention(attention.NAME)), {MASK: _EqualSequences(picked, picked)}
    try:
        expected = for_probing(layer, lambda config: config).forward(**batch | {MASK: None})
        as_batch = twin.forward(**batch | fixed)
        as_packed = unpacked(twin.forward(**flat | fixed), next(iter(batch.values())))
        torch.testing.assert_close(as_packed, as_batch, rtol=0, atol=0)
        ours, own = (_first(output).float() for output in (as_batch, expected))
    except Unfit as unfit:
        return str(unfit)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return "it does not treat each patch alike, apart from its attention"
    tolerance = max(4 * torch.finfo(attention.working_dtype(hidden)).eps, _LEAST_TOLERANCE)
    return None if (ours - own).norm() <= tolerance * own.norm() else "its attention is not plain softmax attention"


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


@dataclass(frozen=True)
class _EqualSequences(Sequences):
    """Those of the probe, with the same arithmetic whether they are packed or not."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
        def by_image(x: Tensor) -> Tensor:
            return (
                x.transpose(1, 2).reshape(_PROBED_IMAGES, _PROBED_PATCHES, *x.shape[1::2]).contiguous().transpose(1, 2)
            )

        out = F.scaled_dot_product_attention(by_image(q), by_image(k), by_image(v), scale=scale, enable_gqa=True)
        return out.transpose(1, 2).reshape(len(q), q.shape[2], q.shape[1], -1)

    def fits(self, query: Tensor, key: Tensor) -> bool:
        tokens = {len(query) * query.shape[2], len(key) * key.shape[2]}
        return len(query) in (1, _PROBED_IMAGES) and tokens == {_PROBED_IMAGES * _PROBED_PATCHES}
