"""Between the interface's layouts and the ops' own, which have the heads before the tokens.

A layout spells its dimensions: B batch, S tokens, N heads, D head size, H = N * D, and T the tokens of a packed batch.
"""

from torch import Tensor

from opweld.fake_impls.checks import Checks

# Of the input, and after an underscore of the output where that differs.
LAYOUTS = ("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND")


def heads_first(checks: Checks, name: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view as BNSD, or as NTD if the layout is packed."""
    checks.tensor(name, tensor, shape=[heads if letter == "N" else letter for letter in layout])
    if layout == "BSH":
        if tensor.shape[2] % heads:
            raise checks.refuse(f"{name}'s last size", tensor.shape[2], f"a multiple of its {heads} heads")
        tensor, layout = tensor.unflatten(2, (heads, tensor.shape[2] // heads)), "BSND"
    return _reordered(tensor, layout, _own_layout(layout))


def pages_of(checks: Checks, name: str, cache: Tensor, heads: int, block_size: int) -> Tensor:
    """A view as [pages, N, page size, D] of a cache that is either that or [pages, page size, H]."""
    pages = heads_first(checks, name, cache, "BSH" if cache.dim() == 3 else "BNSD", heads)
    if block_size not in (0, pages.shape[2]):
        raise checks.refuse("block_size", block_size, f"0 or {name}'s page size, {pages.shape[2]}")
    return pages


def laid_out(out: Tensor, layout: str) -> Tensor:
    """An op's output as a contiguous tensor, which callers go on to `view`."""
    if layout == "BSH":
        return laid_out(out, "BSND").flatten(2)
    return _reordered(out, _own_layout(layout), layout).contiguous()


def _own_layout(layout: str) -> str:
    return "NTD" if "T" in layout else "BNSD"


def _reordered(tensor: Tensor, source: str, target: str) -> Tensor:
    return tensor if source == target else tensor.permute([source.index(letter) for letter in target])
