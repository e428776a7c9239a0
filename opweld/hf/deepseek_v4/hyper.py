"""The gates of DeepSeek-V4's hyper-connections as ops. Traced, Sinkhorn's iterations are most of a layer's graph."""

from typing import Any

import torch
from torch import Tensor


def connection(module: Any, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    settings = (module.hc_sinkhorn_iters, module.hc_eps, _norm_eps(module))
    post, comb, collapsed = torch.ops.opweld.hyper_connection(streams, module.fn, module.base, module.scale, *settings)
    return post.float(), comb.float(), collapsed


def head(module: Any, streams: Tensor) -> Tensor:
    parameters = (module.hc_fn, module.hc_base, module.hc_scale)
    return torch.ops.opweld.hyper_head(streams, *parameters, module.eps, _norm_eps(module))


def _norm_eps(module: Any) -> float:
    """Newer releases have renamed it."""
    norm = module.input_norm
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


BY_CLASS = {"DeepseekV4HyperConnection": connection, "DeepseekV4HyperHead": head}
