"""What the engine makes of transformers' `ContinuousBatchingConfig`."""

import dataclasses

from transformers import ContinuousBatchingConfig

from opweld.engine.memory import Limits
from opweld.hf.steps import Notices

MAX_QUEUE_SIZE = 1 << 20

# Older releases call the page a block.
_PAGE_SIZE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
_SIZES = (_PAGE_SIZE, "num_blocks", "max_batch_tokens", "max_requests_per_batch")
# The engine always does what the last two ask for.
_READ = (
    *_SIZES,
    *("block_size", "max_memory_percent", "allow_block_sharing", "use_cuda_graph", "return_logprobs", "seed"),
    *("max_queue_size", "per_request_processors", "drop_unsupported_processors"),
)


def limits_of(config: ContinuousBatchingConfig, notices: Notices) -> Limits:
    for name in _SIZES:
        if (size := getattr(config, name)) is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"opweld: ContinuousBatchingConfig's {name} is {size!r}, but must be a positive integer")
    if not 0 < (fraction := config.max_memory_percent or Limits.memory_fraction) <= 1:
        raise ValueError(f"opweld: ContinuousBatchingConfig's max_memory_percent is {fraction!r}, but must be up to 1")
    for field in dataclasses.fields(config):
        if field.name not in _READ and getattr(config, field.name) != field.default:
            notices.give(f"{field.name} tunes transformers' own engine, and has no effect on opweld's")
    page_size, graphs = getattr(config, _PAGE_SIZE), config.use_cuda_graph
    return Limits(
        max_tokens=config.max_batch_tokens or Limits.max_tokens,
        max_sequences=config.max_requests_per_batch or Limits.max_sequences,
        page_size=min(page_size, Limits.page_size),
        cache_tokens=config.num_blocks and config.num_blocks * page_size,
        memory_fraction=fraction,
        shares_prefixes=config.allow_block_sharing,
        records=any(graphs) if isinstance(graphs, tuple | list) else graphs is not False,
    )
