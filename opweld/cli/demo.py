"""`opweld demo`: compile a pretrained model, and compare it with eager and Inductor."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from opweld.benchmarks.harness.timing import medians_in_turns, wall_seconds
from opweld.benchmarks.harness.trial import relative_difference
from opweld.benchmarks.reporting.table import format_seconds
from opweld.cli.arguments import MODEL_HELP, Commands, add_count
from opweld.hf.configurations import CONFIGURATIONS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT = (
    "A graphics card spends much of its time waiting for memory. When each step of a model writes its result out "
    "and the next step reads it back, the arithmetic units stand idle. A fused kernel keeps the numbers on the chip "
    "from one step to the next, and so does the same work with far fewer trips. "
)
_GPU_TOKENS, _CPU_TOKENS = 4096, 64
_ROUNDS, _CALLS_PER_ROUND = 5, 10

Run = Callable[[], torch.Tensor]


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="compile a pretrained model and compare it with eager and Inductor")
    parser.add_argument(
        "model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})"
    )
    add_count(parser, "--tokens", f"the prompt's length (default: {_GPU_TOKENS}, or {_CPU_TOKENS} without a GPU)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from opweld.hf.models import default_placement, load_model, prefill_arguments, prompt_length

    device, dtype = default_placement()
    on_gpu = device.type == "cuda"
    # A model this small is bound by launches unless it is replayed from a CUDA graph, whichever backend compiles it.
    settings: dict[str, Any] = {"mode": "reduce-overhead"} if on_gpu else {"options": {"opweld.policy": "always"}}

    model = load_model(arguments.model, device, dtype)
    tokens = prompt_length(model.config, arguments.tokens, default=_GPU_TOKENS if on_gpu else _CPU_TOKENS)
    inputs = prefill_arguments(model, _prompt(arguments.model, model, tokens))
    place = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    print(f"{arguments.model}: a prompt of {tokens} tokens, in {dtype} on {place}\n")

    def run(forward: Callable[..., Any]) -> torch.Tensor:
        return forward(**inputs)[0]

    runs: dict[str, Run] = {"eager": partial(run, model)}
    for backend in ("opweld", "inductor") if on_gpu else ("opweld",):
        runs[backend] = partial(run, torch.compile(model, backend=backend, **settings))

    with torch.no_grad():
        _compile_and_compare(runs)
        if on_gpu:
            print_times(runs, device)
        else:
            print(
                "\nNo GPU was found, so the Triton kernels and the timing were skipped. Every match was fused"
                '\n("opweld.policy": "always"), and the fused ops ran their plain torch references.'
            )
    return 0


def _prompt(name: str, model: "PreTrainedModel", tokens: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    from opweld.hf.models import random_tokens

    if name in CONFIGURATIONS:
        return random_tokens(model, 1, tokens)
    passage = torch.tensor(AutoTokenizer.from_pretrained(name).encode(_TEXT, add_special_tokens=False))
    if not len(passage):
        raise ValueError(f"{name!r} has no tokenizer, which the demo needs for its prompt")
    return passage[torch.arange(tokens) % len(passage)][None].to(model.device)


def _compile_and_compare(runs: dict[str, Run]) -> None:
    from opweld.graph_passes.recording import recorded_rewrites

    expected = runs["eager"]()
    differences = {}
    with recorded_rewrites() as report:
        for backend in [name for name in runs if name != "eager"]:
            print(f'Compiling with backend="{backend}" ...', flush=True)
            differences[backend] = relative_difference(runs[backend](), expected)
    print(f"\n{report}\n\nRelative difference of the output from eager's:")
    for backend, difference in differences.items():
        print(f"  {backend:<8} {difference:>10.1e}")


def print_times(runs: dict[str, Run], device: torch.device) -> None:
    """Time the runs in turns, after a round that records their CUDA graphs."""
    seconds = medians_in_turns(runs, lambda run: wall_seconds(run, _CALLS_PER_ROUND, device), _ROUNDS)
    print("\nWall time per call:")
    for name, time in sorted(seconds.items(), key=lambda item: item[1]):
        comparison = "" if name == "opweld" else f"   opweld's speed-up: {time / seconds['opweld']:.2f}x"
        print(f"  {name:<8} {format_seconds(time):>10}{comparison}")
