"""`opweld explain`: show what the backend would fuse in a model, and what it would leave and why."""

import argparse
import os

import torch

import opweld
from opweld.cli.arguments import MODEL_HELP, Commands, positive_int

_TOKENS = 4096


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="show what would be fused in a model, and what not and why")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--tokens", type=positive_int, metavar="N", help=f"the prompt's length (default: {_TOKENS})")
    parser.add_argument(
        "--gpu", action="store_true", help="build the model on the GPU, to see also which sites pay at this length"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.models import is_quantized, load_config, prefill_arguments, prompt_length, random_model, random_tokens

    if arguments.gpu and not torch.cuda.is_available():
        raise ValueError("--gpu needs a CUDA device, and torch finds none")
    if not arguments.gpu:
        os.environ["OPWELD_POLICY"] = "always"  # Off a GPU, the default policy would decline every site.
    config = load_config(arguments.model)
    tokens = prompt_length(config, arguments.tokens, default=_TOKENS)
    device = torch.device("cuda" if arguments.gpu else "meta")
    if is_quantized(arguments.model, config):  # Its tensors decide the layouts, and which layers can be joined.
        model = opweld.load_quantized(arguments.model, "cuda" if arguments.gpu else "cpu", torch.bfloat16).to(device)
    else:  # Only shapes matter, so the weights are never read.
        model = random_model(config, device, torch.bfloat16)
    with torch.no_grad():
        report = opweld.explain(model, **prefill_arguments(model, random_tokens(model, 1, tokens)))
    print(f"{arguments.model} ({type(model).__name__}): a prompt of {tokens} tokens, in {model.dtype}\n\n{report}")
    if not arguments.gpu:
        print("\nThis counts every site that can be fused. The backend fuses those that pay; --gpu shows which.")
    return 0
