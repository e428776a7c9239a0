"""Tiny vision-language models, and prompts with images as their processors would make them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

Size = tuple[int, int]
"""An image's rows and columns of tokens, each of which is 2 x 2 patches."""

VOCABULARY = 128
_START, _END, _IMAGE, _VIDEO, _AUDIO = range(VOCABULARY - 5, VOCABULARY)
_PATCH, _MERGED = 4, 2
_GEMMA3_SIDE, _GEMMA4_TOKENS = 2, 24

_LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 16}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_QWEN_TEXT = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_GEMMA_TEXT = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_QWEN_TOWER = {"depth": 2, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": _PATCH}
_QWEN_TOKENS = {"image_token_id": _IMAGE, "video_token_id": _VIDEO, "vision_start_token_id": _START}

MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {
        "text_config": _GEMMA_TEXT,
        "vision_config": _LAYERS
        | {"patch_size": _PATCH, "image_size": _GEMMA3_SIDE * _MERGED * _PATCH, "vision_use_head": False},
        "mm_tokens_per_image": _GEMMA3_SIDE**2,
        "image_token_index": _IMAGE,
    },
    "gemma4": {
        "text_config": _GEMMA_TEXT
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
        | {"use_bidirectional_attention": "vision"},
        "vision_config": _LAYERS
        | {"num_key_value_heads": 4, "head_dim": 16, "patch_size": _PATCH, "pooling_kernel_size": _MERGED}
        | {"position_embedding_size": 64},
        "image_token_id": _IMAGE,
        "video_token_id": _VIDEO,
        "audio_token_id": _AUDIO,
    },
    "qwen2_5_vl": {
        "text_config": {name: size for name, size in _QWEN_TEXT.items() if name != "head_dim"},
        "vision_config": _QWEN_TOWER | {"window_size": 2 * _MERGED * _PATCH, "fullatt_block_indexes": [1]},
        **_QWEN_TOKENS,
    },
    "qwen3_vl": {
        "text_config": _QWEN_TEXT,
        "vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        **_QWEN_TOKENS,
    },
}
"""The settings of each, by transformers' `model_type`."""


def prompts_for(config: transformers.PreTrainedConfig, rows: Sequence[Sequence[Size]]) -> dict[str, Any]:
    """A row holds images of these sizes among some text, and is padded on the left. Gemma 3's images have one size."""
    if config.model_type == "gemma3":
        rows = [[(_GEMMA3_SIDE, _GEMMA3_SIDE)] * len(row) for row in rows]

    def words(count: int) -> list[int]:
        return torch.randint(3, _START, (count,)).tolist()

    def prompt(sizes: Sequence[Size]) -> torch.Tensor:
        images = [[*words(2), _START, *[_IMAGE] * (height * width), _END] for height, width in sizes]
        return torch.tensor([*(token for image in images for token in image), *words(5)])

    input_ids = torch.nn.utils.rnn.pad_sequence(list(map(prompt, rows)), batch_first=True, padding_side="left")
    types = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
    text = {"input_ids": input_ids, "attention_mask": (input_ids > 0).long(), types: (input_ids == _IMAGE).long()}
    grids = [(height * _MERGED, width * _MERGED) for row in rows for height, width in row]
    return text | (_pixels(config, grids) if grids else {})


def _pixels(config: transformers.PreTrainedConfig, grids: Sequence[Size]) -> dict[str, Any]:
    if config.model_type == "gemma3":
        return {"pixel_values": torch.randn(len(grids), 3, *[config.vision_config.image_size] * 2)}
    if config.model_type == "gemma4":
        places = torch.full((len(grids), _GEMMA4_TOKENS * _MERGED**2, 2), -1)
        for image, (height, width) in zip(places, grids, strict=True):
            image[: height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
        return {"pixel_values": torch.rand(*places.shape[:2], 3 * _PATCH**2), "image_position_ids": places}
    grid_thw = torch.tensor([(1, *grid) for grid in grids])
    channels = 3 * config.vision_config.temporal_patch_size * _PATCH**2
    return {"pixel_values": torch.randn(int(grid_thw.prod(1).sum()), channels), "image_grid_thw": grid_thw}
