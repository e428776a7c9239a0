"""The multi-token prediction head of Qwen3.5 and Qwen3-Next, which drafts from the model's own hidden states."""

import copy
import os
from typing import Any

import torch
from torch import Tensor, nn

# In these, the logits are a product of the last hidden states and nothing more, and a layer's shape needs no index.
_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3", "qwen3_moe", "llama")
_PREFIX = "mtp."
_EXPERTS = "layers.0.mlp.experts"


class MTPHead(nn.Module):
    """A multi-token prediction head: a drafter for `speculate`, which works from the model's own hidden states.

    It normalises the next token's embedding and the model's last hidden state, joins them in that order and projects
    them to the hidden size. One attention layer of the model's own class follows, then a norm and the model's output
    head.

    `MTPHead(model)` has random weights. The model is Qwen3.5, Qwen3-Next, Qwen3 or Llama.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        decoder = _decoder_of(model)
        config = copy.deepcopy(decoder.config)
        config.num_hidden_layers, config.vocab_size, config.pad_token_id = 1, 1, None
        if getattr(config, "layer_types", None):
            config.layer_types = ["full_attention"]
        with torch.device(model.device):
            self.body = type(decoder)._from_config(config, dtype=model.dtype)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(self.body.norm) for _ in range(2))
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, False, model.device, model.dtype)
        self.eval()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], model: Any, revision: str | None = None) -> "MTPHead":
        """Read the unquantised `mtp.*` weights that transformers leaves out of `model`.

        `name` is the folder or hub name that the model came from, where `revision` chooses a branch, tag or commit. The
        weights may be sharded, and the experts stacked or apart.
        """
        from opweld.quantization.checkpoints.files import Files

        head = cls(model)
        try:
            tensors = Files(str(name), revision).tensors()
            head._load({key.removeprefix(_PREFIX): value for key, value in tensors.items() if key.startswith(_PREFIX)})
        except ValueError as error:
            raise ValueError(f"opweld.MTPHead: cannot load {str(name)!r}: {error}") from error
        return head

    @property
    def device(self) -> torch.device:
        return self.fc.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.fc.weight.dtype

    def join(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        # The layer's input, from the next token's embedding and the last hidden state.
        return self.fc(torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)), -1))

    @torch.no_grad()
    def _load(self, tensors: dict[str, Tensor]) -> None:
        if not tensors:
            raise ValueError(f"it has no weights named {_PREFIX}*")
        places = self._places(by_expert=f"{_EXPERTS}.0.up_proj.weight" in tensors)
        if unknown := tensors.keys() - places.keys():
            raise ValueError(f"{_PREFIX}{min(unknown)} has no place in an unquantised head of one layer")
        for key, place in places.items():
            if key not in tensors:
                raise ValueError(f"{_PREFIX}{key} is missing")
            if tensors[key].shape != place.shape:
                raise ValueError(f"{_PREFIX}{key} is of shape {list(tensors[key].shape)}, not {list(place.shape)}")
            place.copy_(tensors[key])

    def _places(self, by_expert: bool) -> dict[str, Tensor]:
        """Where each of a checkpoint's tensors goes. Some checkpoints stack their experts, and some do not."""
        places = {key.removeprefix("body."): value for key, value in self.state_dict().items()}
        del places["embed_tokens.weight"]
        if by_expert and f"{_EXPERTS}.gate_up_proj" in places:
            gates, ups = places.pop(f"{_EXPERTS}.gate_up_proj").chunk(2, 1)
            for kind, stack in {"gate": gates, "up": ups, "down": places.pop(f"{_EXPERTS}.down_proj")}.items():
                places |= {f"{_EXPERTS}.{expert}.{kind}_proj.weight": weight for expert, weight in enumerate(stack)}
        return places

    def check_fits(self, model: Any) -> None:
        own, needed = self.fc.out_features, _decoder_of(model).config.hidden_size
        if own != needed:
            raise ValueError(f"opweld.MTPHead: its hidden size is {own}, but must be the model's, {needed}")


def _decoder_of(model: Any) -> Any:
    family = model.config.get_text_config(decoder=True).model_type
    if family not in _FAMILIES:
        raise ValueError(f"opweld.MTPHead: the model's type is {family!r}, but must be one of {', '.join(_FAMILIES)}")
    return model.get_decoder()
