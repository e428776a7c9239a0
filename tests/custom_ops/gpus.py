"""GPUs whose paths the tests take, beside the H100 that stands in by default."""

from opweld.custom_ops.runtime.devices import DeviceInfo

A100 = DeviceInfo(80, 108, 166_912, 40 << 20)
RTX_3090 = DeviceInfo(86, 82, 101_376, 6 << 20)
RTX_4090 = DeviceInfo(89, 128, 101_376, 72 << 20)
B200 = DeviceInfo(100, 148, 232_448, 126 << 20)
RTX_5090 = DeviceInfo(120, 170, 101_376, 96 << 20)
