"""The marlin call contract, on the kernels of the quantised products."""
