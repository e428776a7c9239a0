"""Tiles of the linear kernel."""

from dataclasses import dataclass

import torch

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import power_of_two_above

MOST_ROWS = 32
_VOCABULARY = 32768


@dataclass(frozen=True)
class Tiles:
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int = 1
    prefetched_bytes: int = 4096
    """Of each of a program's rows of weights."""
    prefetch_step_bytes: int = 64


def tiles_of(gpu: DeviceInfo, dtype: torch.dtype, rows: int, inputs: int, outputs: int, gated: bool) -> Tiles:
    """`outputs` counts those of all the layers in the launch, and a gate and its up layer once."""
    if rows == 1:
        return _one_row_tiles(inputs, outputs, gated)
    tile_rows = min(power_of_two_above(rows, least=8), MOST_ROWS)
    if dtype == torch.float32:
        return Tiles(tile_rows, 16, 64, 4, 2)
    wide = outputs >= 48 * gpu.num_sms
    if not gpu.is_hopper:
        return Tiles(tile_rows, 32 if wide else 16, 256, 4, 2)
    if tile_rows == 8:
        return Tiles(8, 32, 256, 4, 4) if outputs >= _VOCABULARY else Tiles(8, 16, 512, 4, 3)
    return Tiles(tile_rows, 32, 256, 4, 3) if wide else Tiles(tile_rows, 16, 512, 4, 3)


def transposed_tiles(gpu: DeviceInfo, dtype: torch.dtype, rows: int, outputs: int) -> Tiles:
    """For weights that are contiguous across their outputs, of which a program must take whole sectors.

    Even one row goes to the tensor cores, which turn the tile round as they read it from shared memory.
    """
    tile_rows = min(power_of_two_above(rows, least=8), MOST_ROWS)
    if dtype == torch.float32:
        return Tiles(tile_rows, 32, 64, 4, 3)
    # As wide as leaves a program for nearly every multiprocessor, and as deep as makes a step 32 KiB on Hopper.
    width = 64 if outputs >= 56 * gpu.num_sms else 32 if outputs >= 28 * gpu.num_sms else 16
    return Tiles(tile_rows, width, min((16384 if gpu.is_hopper else 4096) // width, 512), 4, 4)


def _one_row_tiles(inputs: int, outputs: int, gated: bool) -> Tiles:
    """Chosen by the time of whole decode steps: alone, a launch hides what its start and its tail cost."""
    if inputs <= 1024:
        return Tiles(1, 2, power_of_two_above(inputs, least=256), 1 if inputs <= 512 else 2)
    if outputs >= _VOCABULARY or (gated and inputs > 2048):
        # Over many waves of programs, short steps win: they take few registers, so more programs share an SM.
        return Tiles(1, 4, 1024, 4)
    if inputs <= 4096:
        # A program reads its row in one step, so only many small programs keep loads in flight.
        return Tiles(1, 1, 2048, 2) if inputs <= 2048 else Tiles(1, 1, 4096, 4)
    return Tiles(1, 8, 2048, 8) if outputs >= 4096 else Tiles(1, 2, 4096, 4)
