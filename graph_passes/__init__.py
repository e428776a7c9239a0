"""The `torch.compile` backend: finds sites in a Dynamo graph that an opweld op can compute, and swaps the op in."""
