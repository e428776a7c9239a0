"""What opweld's kernels need of Gluon, which is experimental. Their modules are imported only if `GLUON` is on."""

from typing import Any

from opweld.custom_ops.runtime.features import Feature
from opweld.custom_ops.runtime.triton_internals import check_release

_GLUON = "triton.experimental.gluon"
_LANGUAGE, _HOPPER = f"{_GLUON}.language", f"{_GLUON}.language.nvidia.hopper"
_NAMES = {
    _GLUON: "constexpr_function jit",
    f"{_GLUON}.nvidia.hopper": "TensorDescriptor",
    _LANGUAGE: """
        BlockedLayout DistributedLinearLayout DotOperandLayout NVMMADistributedLayout NVMMASharedLayout SliceLayout
        SwizzledSharedLayout allocate_shared_memory arange atomic_add bfloat16 cast cdiv constexpr convert_layout
        float16 float32 full int16 int32 int64 int8 join load max maximum minimum num_programs num_warps program_id
        static_range store sum to_tensor uint32 uint8 warp_specialize where
    """,
    _HOPPER: """
        async_copy.commit_group async_copy.wait_group fence_async_shared warpgroup_mma warpgroup_mma_wait
        mbarrier.MBarrierLayout mbarrier.arrive mbarrier.expect mbarrier.init mbarrier.invalidate mbarrier.wait
    """,
    "triton.tools.ragged_tma": "to_ragged_indices",
}

GLUON = Feature(
    "the Gluon kernels",
    "attention and linear layers run their portable kernels on Hopper too",
    check_release,
    *(f"{module}:{name}" for module, names in _NAMES.items() for name in names.split()),
)

barrier = GLUON.get(f"{_LANGUAGE}:barrier or {_LANGUAGE}:thread_barrier")
copy_to_shared = GLUON.get(f"{_HOPPER}:async_copy.async_load or {_HOPPER}:async_copy.async_copy_global_to_shared")
_BUFFER = GLUON.get(f"{_LANGUAGE}:shared_memory_descriptor")
reinterpret: Any = getattr(_BUFFER, "reinterpret", None) or getattr(_BUFFER, "_reinterpret", None)
load_by_tma = GLUON.get(f"{_HOPPER}:tma.async_load or {_HOPPER}:tma.async_copy_global_to_shared")
