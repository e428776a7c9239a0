"""`opweld generate`: stream a model's continuation of a prompt, and report its speed."""

import argparse
import sys
from functools import partial
from typing import Any

import torch

import opweld
from opweld.cli.arguments import Commands, add_count
from opweld.fake_impls.kv_cache import FORMATS

# The prefill, the decode step's trial run, the recording of its CUDA graph and a replay.
_WARM_UP_TOKENS = 4
_MTP = "mtp"


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="stream text from a model, and report tokens per second")
    parser.add_argument("model", metavar="MODEL", help="a hub name, or a folder with a model and its tokenizer")
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, by the chat template")
    add_count(parser, "--max-new-tokens", "stop after so many", 256)
    parser.add_argument("--cache", choices=FORMATS, default="16-bit", help="the KV cache's format (default: 16-bit)")
    parser.add_argument("--greedy", action="store_true", help="never sample, whatever the model's own settings say")
    parser.add_argument(
        "--draft", metavar="MODEL", help=f"speculate with this smaller model, or with the model's own head if {_MTP!r}"
    )
    add_count(parser, "--drafts", "tokens drafted in each round (default: 3)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.cli.streaming import TimedStreamer
    from opweld.hf.models import load_text_generator, prompt_length

    if arguments.drafts and not arguments.draft:
        raise ValueError("--drafts needs --draft")
    model, tokenizer = load_text_generator(arguments.model)
    prompt = _encode(tokenizer, arguments.prompt, arguments.chat).to(model.device)
    tokens = prompt_length(model.config, prompt.shape[1], prompt.shape[1], spare=arguments.max_new_tokens)
    settings: dict[str, Any] = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    settings["max_cache_len"] = tokens + arguments.max_new_tokens
    if arguments.greedy:
        settings["do_sample"] = False

    warm_up = min(_WARM_UP_TOKENS, arguments.max_new_tokens)
    if arguments.draft:
        generate = partial(_speculator(model, arguments).generate, **settings)
        unstopped: dict[str, Any] = {"eos_token_id": None}
    else:
        opweld.accelerate(model, cache=arguments.cache)
        generate = partial(model.generate, **settings, cache_implementation="static")
        unstopped = {"min_new_tokens": warm_up}
    print("Compiling...", file=sys.stderr)
    generate(max_new_tokens=warm_up, **unstopped)

    streamer = TimedStreamer(tokenizer)
    result = generate(max_new_tokens=arguments.max_new_tokens, streamer=streamer)
    drafts = f"; {result.accepted} of {result.drafted} drafts accepted" if arguments.draft else ""
    print(streamer.summary(tokens) + drafts, file=sys.stderr)
    return 0


def _speculator(model: Any, arguments: argparse.Namespace) -> Any:
    from opweld.hf.models import load_model

    drafter: Any
    if arguments.draft == _MTP:
        drafter = opweld.MTPHead.from_pretrained(arguments.model, model)
    else:
        drafter = load_model(arguments.draft, model.device, model.dtype)
    drafts = {"drafts": arguments.drafts} if arguments.drafts else {}
    return opweld.speculate(model, drafter, cache=arguments.cache, **drafts)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    if chat:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    if not encoded["input_ids"].numel():
        raise ValueError("the prompt has no tokens")
    return encoded["input_ids"]
