"""Tiles of the hyper-connections' kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above

THREADS = 128
_MAX_SPLIT_K, _PROGRAMS_PER_SM = 32, 3


@dataclass(frozen=True)
class ProjectionTiles:
    block_m: int
    block_n: int
    block_k: int
    split_k: int
    """The programs that share a token's channels. The logits are too few to fill the GPU without."""
    k_tiles: int


def projection_tiles(gpu: DeviceInfo, M: int, N: int, K: int, element_size: int) -> ProjectionTiles:
    """Hopper's warpgroups take 64 rows, and are then twice as fast as warps are on 32."""
    block_n = power_of_two_above(N, least=16)
    if gpu.is_hopper and M > 64 and element_size == 2:
        block_m, block_k = 64, 64
    else:
        block_m, block_k = 16 if M <= 16 else 32, 256 // element_size // ceil_div(block_n, 64)
    wanted = ceil_div(_PROGRAMS_PER_SM * gpu.num_sms, ceil_div(M, block_m))
    split_k = min(power_of_two_above(wanted), _MAX_SPLIT_K, power_of_two_above(ceil_div(K, block_k)))
    return ProjectionTiles(block_m, block_n, block_k, split_k, ceil_div(K, split_k * block_k))


def block_d(hidden_size: int) -> int:
    """Sixteen bytes of each stream for a thread."""
    return min(power_of_two_above(hidden_size), 8 * THREADS)
