"""`opweld generate`: stream a model's continuation of a prompt, or answer a file of prompts."""

import argparse
import importlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

import opweld
from opweld.cli.arguments import Commands, add_count, output_file
from opweld.cli.text_model import add_model_options, encode, load_text_model

# The prefill, the decode step's trial run, the recording of its CUDA graph and a replay.
_WARM_UP_TOKENS = 4
_MTP, _NGRAMS = "mtp", "ngram"
_NEEDS = {"drafts": "draft", "draft": "prompt", "resume": "output", "output": "prompts"}


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="stream text from a model, or answer a file of prompts")
    add_model_options(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="a JSON Lines file, with a prompt on each line")
    parser.add_argument("--output", type=output_file, metavar="FILE", help="write the results of --prompts here")
    parser.add_argument("--resume", action="store_true", help="add to --output the results that it lacks")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, by the chat template")
    add_count(parser, "--max-new-tokens", "stop after so many", 256)
    parser.add_argument("--greedy", action="store_true", help="never sample, whatever the model's own settings say")
    parser.add_argument(
        "--draft",
        metavar="MODEL",
        help=f"speculate with a smaller model, the model's own head ({_MTP}) or the text so far ({_NGRAMS})",
    )
    add_count(parser, "--drafts", "tokens drafted in each round (default: 3)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    for option, needed in _NEEDS.items():
        if getattr(arguments, option) and getattr(arguments, needed) is None:
            raise ValueError(f"--{option} needs --{needed}")
    if arguments.prompts is None:
        return _stream(arguments)
    importlib.import_module("transformers")  # It brings the packages that the next one imports.
    from opweld.cli.batch import answer_file

    return answer_file(arguments)


def _stream(arguments: argparse.Namespace) -> int:
    from opweld.cli.streaming import TimedStreamer
    from opweld.hf.models import prompt_length

    model, tokenizer = load_text_model(arguments)
    prompt = torch.tensor([encode(tokenizer, arguments.prompt, arguments.chat)], device=model.device)
    tokens = prompt_length(model.config, prompt.shape[1], prompt.shape[1], spare=arguments.max_new_tokens)
    settings: dict[str, Any] = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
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
    elif arguments.draft == _NGRAMS:
        drafter = _NGRAMS
    else:
        drafter = load_model(arguments.draft, model.device, model.dtype)
    drafts = {"drafts": arguments.drafts} if arguments.drafts else {}
    return opweld.speculate(model, drafter, cache=arguments.cache, **drafts)
