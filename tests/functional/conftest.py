from tests.custom_ops.conftest import run_the_kernels, tf32

__all__ = ["run_the_kernels", "tf32"]
