"""The checks of the ops that keep a state for each sequence."""

from torch import Tensor

from opweld.fake_impls.checks import INDICES, Checks


def count_sequences(checks: Checks, batch: int, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return batch
    checks.tensor("cu_seqlens", cu_seqlens, INDICES, ("sequences + 1",))
    if cu_seqlens.shape[0] == 0:
        raise checks.refuse("cu_seqlens", "empty", "of shape [sequences + 1]")
    if batch != 1:
        raise checks.refuse("the batch size", batch, "1 with cu_seqlens, which packs sequences end to end")
    return cu_seqlens.shape[0] - 1


def check_slots(
    checks: Checks, batch: int, state_indices: Tensor | None, steps: Tensor | None, cu_seqlens: Tensor | None
) -> int | str:
    """Returns the size that the pool's first dimension must have."""
    sequences = count_sequences(checks, batch, cu_seqlens)
    if steps is not None and cu_seqlens is not None:
        raise checks.refuse("steps", "given", "None with cu_seqlens")
    checks.tensor("state_indices", state_indices, INDICES, (sequences,))
    checks.tensor("steps", steps, INDICES, (sequences,))
    return sequences if state_indices is None else "slots"
