"""`opweld explain`: show what the backend would fuse in a model, and what it would leave and why."""

import argparse
import os

import torch

import opweld
from opweld.cli.arguments import MODEL_HELP, Commands, add_count

_TOKENS = 4096


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="show what would be fused in a model, and what not and why")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_count(parser, "--tokens", f"the prompt's length (default: {_TOKENS})")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--on", metavar="SM", help="show which sites pay on such a GPU, as in sm_90; needs no GPU")
    where.add_argument("--gpu", action="store_true", help="build the model on this GPU, and show which sites pay there")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.hf import models

    if arguments.gpu and not torch.cuda.is_available():
        raise ValueError("--gpu needs a CUDA device, and torch finds none")
    explain = opweld.explain if arguments.on is None else opweld.explain.on(arguments.on)
    counts_all = not arguments.gpu and arguments.on is None
    if counts_all:
        os.environ["OPWELD_POLICY"] = "always"  # Off a GPU, the default policy would decline every site.
    config = models.load_config(arguments.model)
    tokens = models.prompt_length(config, arguments.tokens, default=_TOKENS)
    device = torch.device("cuda" if arguments.gpu else "meta")
    if models.is_quantized(arguments.model, config):  # Its tensors decide the layouts, and which layers can be joined.
        model = opweld.load_quantized(arguments.model, "cuda" if arguments.gpu else "cpu", torch.bfloat16).to(device)
    else:  # Only shapes matter, so the weights are never read.
        model = models.random_model(config, device, torch.bfloat16)
    with torch.no_grad():
        report = explain(model, **models.prefill_arguments(model, models.random_tokens(model, 1, tokens)))
    call = f"a prompt of {tokens} tokens, in {model.dtype}" + (f", on {arguments.on}" if arguments.on else "")
    print(f"{arguments.model} ({type(model).__name__}): {call}\n\n{report}")
    if counts_all:
        print("\nThis counts every site that can be fused. To see those that pay, add --on sm_90 or --gpu.")
    return 0
