"""The ops. Importing this package registers all of them under `torch.ops.opweld`."""

from opweld.custom_ops.attention import ops as _attention  # noqa: F401
from opweld.custom_ops.cache import ops as _cache  # noqa: F401
from opweld.custom_ops.glu import ops as _glu  # noqa: F401
from opweld.custom_ops.linear import ops as _linear  # noqa: F401
from opweld.custom_ops.marlin import ops as _marlin  # noqa: F401
from opweld.custom_ops.moe import ops as _moe  # noqa: F401
from opweld.custom_ops.norm import ops as _norm  # noqa: F401
from opweld.custom_ops.quantized import ops as _quantized  # noqa: F401
from opweld.custom_ops.rope import ops as _rope  # noqa: F401
