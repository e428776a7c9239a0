"""Registration and autograd of the embedding."""

from types import SimpleNamespace

from torch import Tensor

from opweld.custom_ops.embedding import launchers, reference
from opweld.custom_ops.runtime.registration import Op
from opweld.fake_impls import embedding as fake

embedding = Op(fake.embedding, reference.embedding, launchers.embedding)
embedding_backward = Op(fake.embedding_backward, reference.embedding_backward, launchers.embedding_backward)


@embedding.gradient(saves=("input",), shapes=("weight",))
def _embedding_gradient(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    settings = (call.weight_shape[0], call.padding_idx, call.scale_grad_by_freq)
    return {"weight": embedding_backward(grad, call.input, *settings)}
