"""A rank's own number as a tensor."""

import torch
from torch import Tensor

from opweld.distributed.collective_internals import group_named


@torch.library.custom_op("opweld::own_rank", mutates_args=())
def own_rank(like: Tensor, group_name: str) -> Tensor:
    """Found as the graph runs. Ranks share torch's compile caches, so a constant could be another rank's."""
    return like.new_full((), group_named(group_name).rank(), dtype=torch.int32)


own_rank.register_fake(lambda like, group_name: like.new_empty((), dtype=torch.int32))
