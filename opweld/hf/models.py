"""Turn a MODEL of the command line (a named configuration, a folder or a hub name) into a transformers model."""

import copy
import inspect
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from opweld.hf.configurations import CONFIGURATIONS
from opweld.quantization.checkpoints import load_quantized
from opweld.quantization.checkpoints.files import Files
from opweld.quantization.checkpoints.schemes import find_settings


def load_config(name: str) -> PreTrainedConfig:
    """Read the configuration of a text model, or raise a one-line `ValueError` that says what is wrong with `name`."""
    if name in CONFIGURATIONS:
        return transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGURATIONS[name]))
    if Path(name).exists() and not Path(name, "config.json").is_file():
        raise ValueError(f"cannot load {name!r}: it is not a folder with a config.json")
    try:
        config = Files(name).config()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {name!r} as a folder, a hub name or one of {', '.join(CONFIGURATIONS)}: "
            + str(error).strip().partition("\n")[0]
        ) from error
    main_input = random_model(config, torch.device("meta"), torch.float32).main_input_name
    if main_input != "input_ids":
        raise ValueError(f"{name!r} takes {main_input}, and the command line can only make up tokens")
    return config


def is_decoder(config: PreTrainedConfig) -> bool:
    """Whether the model predicts the next token from a single stream of tokens."""
    # BERT and its kin have a causal head too, which their checkpoints do not use unless they say so.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder and not config.is_encoder_decoder


def is_quantized(name: str, config: PreTrainedConfig) -> bool:
    return name not in CONFIGURATIONS and find_settings(Files(name), config) is not None


def random_model(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Build the model with weights drawn directly on `device`; on the meta device they take no memory."""
    with device:
        model = _auto_class(config).from_config(config, dtype=dtype)
    for name, table in model.named_buffers():
        # DeepSeek-V4 reads this token-to-experts table from its checkpoint. As zeros, it would use one expert.
        if name.endswith("tid2eid"):
            experts = torch.rand(len(table), config.n_routed_experts, device=device).argsort()
            table.copy_(experts[:, : table.shape[1]])
    return model.eval()


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Load a checkpoint, dense or quantised, or draw random weights for a named configuration."""
    config = load_config(name)
    if name in CONFIGURATIONS:
        return random_model(config, device, dtype)
    if is_quantized(name, config):
        return load_quantized(name, device, dtype)
    return _auto_class(config).from_pretrained(name, config=config, dtype=dtype).to(device)


def load_text_generator(name: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """A pretrained decoder and its tokenizer: by default in bfloat16 on the GPU, or in float32 if there is none."""
    if name in CONFIGURATIONS:
        raise ValueError(f"{name!r} has random weights and no tokenizer: give a hub name or a folder")
    if not is_decoder(load_config(name)):
        raise ValueError(f"this needs a causal language model, and {name!r} is not one")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    device, default = default_placement()
    return load_model(name, device, dtype or default), tokenizer


def default_placement() -> tuple[torch.device, torch.dtype]:
    return (torch.device("cuda"), torch.bfloat16) if torch.cuda.is_available() else (torch.device("cpu"), torch.float32)


def prompt_length(config: PreTrainedConfig, requested: int | None, default: int, spare: int = 0) -> int:
    """The requested length, or the default halved until the model has a position for each token and `spare` more."""
    config = config.get_text_config()
    room = (getattr(config, "max_position_embeddings", None) or math.inf) - spare
    while default > max(room, 1):
        default //= 2
    length = requested or default
    # Rotary positions go on past the trained length; a table of positions ends there.
    if length > room and not getattr(config, "rope_parameters", None):
        raise ValueError(f"the model has {room + spare} positions, and {length + spare} tokens need more")
    return length


def random_tokens(model: PreTrainedModel, batch: int, tokens: int) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, tokens), device=model.device)


def prefill_arguments(model: PreTrainedModel, input_ids: torch.Tensor) -> dict[str, Any]:
    """The keywords of one pass over a whole prompt, keeping no cache and only the last token's logits."""
    wanted = {"decoder_input_ids": input_ids, "use_cache": False, "logits_to_keep": 1}
    accepted = inspect.signature(model.forward).parameters
    return {"input_ids": input_ids} | {name: value for name, value in wanted.items() if name in accepted}


def _auto_class(config: PreTrainedConfig) -> Any:
    return transformers.AutoModelForCausalLM if is_decoder(config) else transformers.AutoModel
