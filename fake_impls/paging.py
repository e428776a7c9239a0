"""What DeepSeek's ops share: caches of [pages, page size, 1, row], packed sequences, and plans of work."""

import torch
from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks, empty

MAX_POSITIONS = 1 << 30
PLAN_SIZE = 1024


def check_paged(
    checks: Checks,
    name: str,
    cache: Tensor,
    table_name: str,
    table: Tensor | None,
    batch: int | str,
    dtypes: tuple[torch.dtype, ...],
    width: int,
) -> None:
    checks.tensor(name, cache, dtypes, (batch if table is None else "pages", "page size", 1, width))
    checks.tensor(table_name, table, INDICES, (batch, "pages of a sequence"))
    if table is not None and cache.shape[1] == 0:
        raise checks.refuse(f"the page size of {name}", 0, "1 or more")
    checks.between(f"the capacity of {name}", capacity_of(cache, table), 0, MAX_POSITIONS)


def capacity_of(cache: Tensor, table: Tensor | None) -> int:
    """The rows that one sequence can have."""
    return cache.shape[1] * (1 if table is None else table.shape[1])


def count_packed(checks: Checks, name: str, boundaries: Tensor) -> int:
    checks.tensor(name, boundaries, INDICES, ("batch + 1",))
    if boundaries.shape[0] < 2:
        raise checks.refuse(name, f"of length {boundaries.shape[0]}", "of length 2 or more")
    return boundaries.shape[0] - 1


def empty_plan(checks: Checks, name: str, lengths: Tensor, num_tokens: int, is_packed: bool) -> Tensor:
    checks.tensor(name, lengths, INDICES, ("batch",))
    checks.not_negative("num_tokens", num_tokens)
    batch = lengths.shape[0]
    if not is_packed and (num_tokens % batch if batch else num_tokens):
        raise checks.refuse("num_tokens", num_tokens, f"a multiple of the {batch} sequences, unless they are packed")
    return empty(lengths, (PLAN_SIZE,), torch.int32)
