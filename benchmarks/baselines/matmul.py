"""The peer of the matrix product."""

import torch

from opweld.benchmarks.baselines.entrants import Lineup, as_is

LINEUPS: dict[str, Lineup] = {"matmul": {"cuBLAS": as_is(torch.matmul)}}
