"""Hyper-connections: a residual of N streams, [..., N, D], which gates collapse for a block and mix after it."""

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
    """DeepSeek-V4's hyper-connection: collapse N residual streams for a block, and find the gates for `hyper_mix`.

    A token's logits are `weight` times its flattened, RMS-normalised streams. They fall into groups of N, N and N * N,
    for the collapse, `post` and `comb`. It has no gradients.

    Args:
        streams: [..., N, D], for up to 8 streams.
        weight, base: [(2 + N) * N, N * D], and an offset for each logit.
        scale: [3]: a factor for each group.
        iterations: Of Sinkhorn's normalisation, up to 1,024.
        eps, norm_eps: The first is added to the collapse's gates and in Sinkhorn's divisions, the second in the norm.

    Returns:
        `(post, comb, x)`. `post`, [..., N], is `2 * sigmoid(logit)`. `comb`, [..., N, N], is a softmax of each row,
        after Sinkhorn's iterations. The block's input x, [..., D], is the sum of the streams, each times
        `sigmoid(logit) + eps`.
    """
    checks = Checks("hyper_connection", streams.device)
    count = _check_streams(checks, streams)
    _check_gating(checks, streams, weight, base, scale, (2 + count) * count, 3, eps, norm_eps)
    checks.between("iterations", iterations, 1, MAX_ITERATIONS)
    return empty(streams, streams.shape[:-1]), empty(streams, (*streams.shape[:-1], count)), _collapsed(streams)


def hyper_head(
    streams: Tensor, weight: Tensor, base: Tensor, scale: Tensor, eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    """The collapse of `hyper_connection` alone: the sum of the streams, each times `sigmoid(logit) + eps`.

    It has no gradients.

    Args:
        streams: [..., N, D], for up to 8 streams. The result is [..., D].
        weight, base, scale: [N, N * D], [N] and [1]. The logits are `scale * weight @ normed + base`.
        norm_eps: Of the RMS norm of the flattened streams.
    """
    checks = Checks("hyper_head", streams.device)
    _check_gating(checks, streams, weight, base, scale, _check_streams(checks, streams), 1, eps, norm_eps)
    return _collapsed(streams)


def hyper_mix(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The residual streams after a block: `post[..., None] * update[..., None, :] + comb.mT @ streams`.

    It has no gradients.

    Args:
        streams: [..., N, D], for up to 8 streams. So is the result.
        update: [..., D]: the block's output.
        post, comb: [..., N] and [..., N, N], from `hyper_connection`.
    """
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
