"""What the tiles of every GEMM have in common."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmTiles:
    """Of `[M, K] @ [K, N]`. In a linear layer M counts tokens, N outputs and K inputs."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    def arguments(self) -> dict[str, int]:
        blocks = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return blocks | {"num_warps": self.num_warps, "num_stages": self.num_stages}
