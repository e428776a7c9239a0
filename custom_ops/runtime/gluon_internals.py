"""The parts of Gluon, which is experimental, whose names differ between the releases that opweld knows."""

from triton.experimental.gluon import language
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

barrier = getattr(language, "barrier", None) or language.thread_barrier
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
load_by_tma = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
