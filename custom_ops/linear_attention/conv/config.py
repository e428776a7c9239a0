"""Tiles of the convolution kernels."""

from dataclasses import dataclass

from opweld.custom_ops.runtime.devices import DeviceInfo
from opweld.custom_ops.runtime.launch import ceil_div, power_of_two_above
from opweld.fake_impls.conv import MOST_TAPS

# Backward needs the first step to cover the history, so this is no fewer than the taps.
TOKENS_IN_FLIGHT = MOST_TAPS
MOST_SHIFTED_COLUMNS = 16
SEARCHED_TOKENS = 256
# Spans are cut so that this many warps on each multiprocessor share the work evenly, and their registers must fit.
RESIDENT_WARPS = 16
MOST_BACKWARD_REGISTERS = 2048 // RESIDENT_WARPS


@dataclass(frozen=True)
class ConvTiles:
    channels: int
    tokens: int
    """Loaded together, in one step of a program."""
    span: int
    """The tokens that a program owns."""
    warps: int


def forward_tiles(gpu: DeviceInfo, batch: int, width: int, length: int, taps: int, element_size: int) -> ConvTiles:
    if length <= TOKENS_IN_FLIGHT:
        return whole_sequence_tiles(gpu, batch, width, length)
    channels, warps = _channels_and_warps(width, (16 if taps <= 4 else 8) // element_size)
    steps = _steps(gpu, batch * ceil_div(width, channels) * warps, length, most=4)
    return ConvTiles(channels, TOKENS_IN_FLIGHT, steps * TOKENS_IN_FLIGHT, warps)


def whole_sequence_tiles(gpu: DeviceInfo, batch: int, width: int, length: int) -> ConvTiles:
    """A decode step waits on latency, so a thread takes a single channel until the GPU is full."""
    channels, warps = _channels_and_warps(width, 1 if batch * width <= 1024 * gpu.num_sms else 4)
    return ConvTiles(channels, min(power_of_two_above(length), TOKENS_IN_FLIGHT), length, warps)


def backward_tiles(gpu: DeviceInfo, batch: int, width: int, length: int, taps: int, element_size: int) -> ConvTiles:
    """Spans are long, since each leaves a row of partial sums, and end where the overrun fills the last step."""
    channels, warps = _channels_and_warps(width, (8 if taps <= 4 else 4) // element_size)
    steps = max(_steps(gpu, batch * ceil_div(width, channels) * warps, length, most=16), 2)
    return ConvTiles(channels, TOKENS_IN_FLIGHT, steps * TOKENS_IN_FLIGHT - (taps - 1), warps)


def _channels_and_warps(width: int, per_thread: int) -> tuple[int, int]:
    channels = min(power_of_two_above(width, least=32), 128 * per_thread)
    return channels, max(channels // (32 * per_thread), 1)


def _steps(gpu: DeviceInfo, warps_across: int, length: int, most: int) -> int:
    return min(ceil_div(warps_across * length, RESIDENT_WARPS * gpu.num_sms * TOKENS_IN_FLIGHT), most)
