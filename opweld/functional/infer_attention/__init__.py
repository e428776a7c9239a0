"""The interface of torch_npu's `npu_fused_infer_attention_score` on opweld's kernels."""

from opweld.functional.infer_attention.function import fused_infer_attention_score

__all__ = ["fused_infer_attention_score"]
