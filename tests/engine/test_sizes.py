import pytest
import torch

from opweld.engine import memory
from opweld.engine.batch import Batch
from opweld.engine.cache import PagedCache
from opweld.engine.layout import Attention, DeltaNet, Heads, Layout
from opweld.fake_impls.kv_cache import FORMATS
from opweld.graph_passes.cudagraphs import recordings

pytestmark = pytest.mark.no_device

HEADS = Heads(8, 128, 128, torch.bfloat16)
DELTA_NET = DeltaNet((8192, 4), (32, 128, 128), torch.bfloat16)
GIB = 1 << 30


def layout_of(*layers, format="16-bit"):
    return Layout(layers, format, 128256, torch.bfloat16, torch.device("meta"))


def test_a_bucket_holds_its_step_and_shows_whether_it_only_decodes():
    bucket, buckets = Batch(layout_of(Attention(HEADS)), 64, 512).bucket, set()
    for tokens in (*range(1, 600), *range(600, 8193, 13)):
        for sequences in range(1, min(tokens, 512) + 1):
            rows, columns = bucket(tokens, sequences)
            assert tokens <= rows <= max(tokens + 7, tokens * 1.125)
            assert max(sequences, 2) <= columns <= min(rows, 512)
            assert (columns == rows) == (sequences == tokens)
            buckets.add((rows, columns))
    assert sum(rows <= 512 for rows, _ in buckets) < 300
    assert len(buckets) < recordings._MOST_RECORDINGS


@pytest.mark.parametrize(
    ("windows", "groups"),
    [([None] * 32, 1), ([128, None] * 12, 2), (([1024] * 5 + [None]) * 10 + [1024] * 2, 5), ([8] * 7 + [None], 8)],
)
def test_windows_share_a_pool_and_waste_little_of_a_page(windows, groups):
    (pool,) = layout_of(*(Attention(HEADS, window) for window in windows)).pools
    assert len(pool.groups) == groups
    assert sorted(layer for _, layers in pool.groups for layer in layers) == list(range(len(windows)))
    assert all(windows[layer] == window for window, layers in pool.groups for layer in layers)
    assert pool.depth * groups <= len(windows) * 1.125


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layers", [[Attention(HEADS)] * 32, [*[DELTA_NET] * 3, Attention(HEADS)] * 8])
def test_the_cache_fills_its_budget(layers, format):
    layout, limits = layout_of(*layers, format=format), memory.Limits()
    pools, slots = memory.plan(layout, limits, 40 * GIB)
    cache = PagedCache(layout, Batch(layout, limits.page_size, slots), pools, limits.page_size, slots)
    assert 36 * GIB < cache.bytes <= 40 * GIB


def test_too_little_memory_is_named():
    with pytest.raises(MemoryError, match="too little for one page"):
        memory.plan(layout_of(*[Attention(HEADS)] * 32), memory.Limits(), 1 << 22)
