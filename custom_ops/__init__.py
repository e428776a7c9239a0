"""The ops. Importing this package registers all of them under `torch.ops.opweld`."""

from opweld.custom_ops.attention import ops as _attention  # noqa: F401
from opweld.custom_ops.block_sparse import ops as _block_sparse  # noqa: F401
from opweld.custom_ops.cache import ops as _cache  # noqa: F401
from opweld.custom_ops.compressor import ops as _compressor  # noqa: F401
from opweld.custom_ops.conv import ops as _conv  # noqa: F401
from opweld.custom_ops.cross_entropy import ops as _cross_entropy  # noqa: F401
from opweld.custom_ops.delta import ops as _delta  # noqa: F401
from opweld.custom_ops.gdn_gating import ops as _gdn_gating  # noqa: F401
from opweld.custom_ops.glu import ops as _glu  # noqa: F401
from opweld.custom_ops.hyper import ops as _hyper  # noqa: F401
from opweld.custom_ops.indexer import ops as _indexer  # noqa: F401
from opweld.custom_ops.linear import ops as _linear  # noqa: F401
from opweld.custom_ops.marlin import ops as _marlin  # noqa: F401
from opweld.custom_ops.moe import ops as _moe  # noqa: F401
from opweld.custom_ops.norm import ops as _norm  # noqa: F401
from opweld.custom_ops.quantized import ops as _quantized  # noqa: F401
from opweld.custom_ops.rope import ops as _rope  # noqa: F401
from opweld.custom_ops.sparse import ops as _sparse  # noqa: F401
from opweld.custom_ops.speculation import ops as _speculation  # noqa: F401
from opweld.custom_ops.typhoon import ops as _typhoon  # noqa: F401
