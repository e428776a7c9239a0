"""KV caches, contiguous or paged, plain or quantised."""
