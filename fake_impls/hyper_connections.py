"""Hyper-connections, in which the residual is N streams, [..., N, D], that gates collapse for a block and mix after it.

A token's logits are `weight` times its flattened and RMS-normalised streams. Each group of them (N for the collapse, N
for the block's output, and N * N for the mixing) has a factor in `scale`, and each logit an offset in `base`.
"""

from torch import Tensor

from opweld.fake_impls.checks import Checks, empty

MAX_STREAMS, MAX_ITERATIONS = 8, 1 << 10


def hyper_connection(
    streams: Tensor,
    weight: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gates `post` [..., N], the mixing matrix `comb` after Sinkhorn's iterations, and the collapsed streams."""
    checks = Checks("hyper_connection", streams.device)
    count = _check_streams(checks, streams)
    _check_gating(checks, streams, weight, base, scale, (2 + count) * count, 3, eps, norm_eps)
    checks.between("iterations", iterations, 1, MAX_ITERATIONS)
    return empty(streams, streams.shape[:-1]), empty(streams, (*streams.shape[:-1], count)), _collapsed(streams)


def hyper_head(
    streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    """The collapse alone: the sum of the streams, each times `sigmoid(logit) + eps`."""
    checks = Checks("hyper_head", streams.device)
    _check_gating(checks, streams, weight, base, scale, _check_streams(checks, streams), 1, eps, norm_eps)
    return _collapsed(streams)


def hyper_mix(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams: `post[..., None] * update[..., None, :] + comb.mT @ streams`."""
    checks = Checks("hyper_mix", streams.device)
    count = _check_streams(checks, streams)
    checks.tensor("update", update, shape=(*streams.shape[:-2], streams.shape[-1]))
    checks.tensor("post", post, shape=streams.shape[:-1])
    checks.tensor("comb", comb, shape=(*streams.shape[:-1], count))
    return empty(streams)


def _collapsed(streams: Tensor) -> Tensor:
    return empty(streams, (*streams.shape[:-2], streams.shape[-1]))


def _check_streams(checks: Checks, streams: Tensor) -> int:
    """Returns their number."""
    checks.tensor("streams", streams, shape=(*streams.shape[:-2], "streams", "channels"))
    checks.between("the number of streams", streams.shape[-2], 1, MAX_STREAMS)
    if streams.shape[-1] == 0:
        raise checks.refuse("the number of channels", 0, "1 or more")
    return streams.shape[-2]


def _check_gating(
    checks: Checks,
    streams: Tensor,
    weight: Tensor,
    base: Tensor,
    scale: Tensor,
    logits: int,
    groups: int,
    eps: float,
    norm_eps: float,
) -> None:
    checks.tensor("weight", weight, shape=(logits, streams.shape[-2] * streams.shape[-1]))
    checks.tensor("base", base, shape=(logits,))
    checks.tensor("scale", scale, shape=(groups,))
    checks.not_negative("eps", eps)
    checks.not_negative("norm_eps", norm_eps)
