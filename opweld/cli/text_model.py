"""The model of `opweld generate` and `opweld serve`, and its options."""

import argparse
from typing import Any

import torch

import opweld
from opweld.custom_ops.gemm.quantized.rounding import check_format
from opweld.fake_impls.kv_cache import CODECS


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder with a model and its tokenizer")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, and float32 without"
    )
    parser.add_argument("--weights", metavar="FORMAT", help="round the weights to such a format as int4 or fp8")
    parser.add_argument("--cache", choices=CODECS, help="the KV cache's format (default: the checkpoint's, or 16-bit)")


def load_text_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """With its tokenizer. It is not accelerated yet."""
    from opweld.hf.models import load_text_generator

    if arguments.weights:
        check_format(arguments.weights)
    model, tokenizer = load_text_generator(arguments.model, arguments.dtype and getattr(torch, arguments.dtype))
    return opweld.quantize(model, arguments.weights) if arguments.weights else model, tokenizer


def encode(tokenizer: Any, prompt: str | list[dict[str, Any]], chat: bool) -> list[int]:
    """`prompt` is a chat's messages, or text, which with `chat` becomes a user's message."""
    if isinstance(prompt, str) and not chat:
        encoded = tokenizer(prompt)
    else:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(_with_plain_text, prompt)
        encoded = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True)
    if not encoded["input_ids"]:
        raise ValueError("the prompt has no tokens")
    return encoded["input_ids"]


def _with_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    """The templates of text models expect a string. Parts are joined as transformers' server joins them."""
    parts = message.get("content")
    return message | {"content": " ".join(part["text"] for part in parts)} if isinstance(parts, list) else message
