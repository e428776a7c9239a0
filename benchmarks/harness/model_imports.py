"""What every model's trial imports. The fork server imports this module, to do that once for all of them."""

from opweld.benchmarks.harness.forking import hidden

# transformers imports torchao wherever it is installed, and torchao starts CUDA, which a fork could then not use.
with hidden("torchao"):
    import transformers.modeling_layers  # noqa: F401

    import opweld.benchmarks.harness.model_trials  # noqa: F401
