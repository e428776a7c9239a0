"""Registration and autograd of the embedding."""

from types import SimpleNamespace

import torch
from torch import Tensor

from opweld.custom_ops.primitives.embedding import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import embedding as fake

embedding = Op(fake.embedding, reference.embedding, launchers.embedding)
embedding_backward = Op(fake.embedding_backward, reference.embedding_backward, launchers.embedding_backward)


@embedding.gradient(saves=("input",), shapes=("weight",))
def _embedding_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    settings = (call.weight_shape[0], call.padding_idx, call.scale_grad_by_freq)
    return {"weight": embedding_backward(grad, call.input, *settings)}


@embedding_backward.gradient(saves=("input",))
def _embedding_backward_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    indices, row_count = call.input, call.num_embeddings
    if call.padding_idx is not None:
        indices = indices.where(indices != call.padding_idx % row_count, -1)
    if call.scale_grad_by_freq:
        ones = torch.ones(*indices.shape, 1, dtype=torch.float32, device=indices.device)
        grad = grad / embedding_backward(ones, indices, row_count, None, False).clamp(min=1)
    return {"grad": embedding(indices, grad)}
