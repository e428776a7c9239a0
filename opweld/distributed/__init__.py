"""Experts that are spread over the ranks of a process group. Importing this also lets the ops take DTensors."""

import torch

from opweld.distributed.all_to_all import Dispatched, combine, dispatch
from opweld.distributed.experts import fused_moe

__all__ = ["Dispatched", "combine", "dispatch", "fused_moe"]

if torch.distributed.is_available():  # Dynamo has then imported DTensor already, so this costs no time.
    from opweld.distributed import sharding

    sharding.register_rules()
