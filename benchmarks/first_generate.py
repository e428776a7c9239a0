"""The wait for the first `generate()` after `opweld.accelerate`: `python -m opweld.benchmarks.first_generate`."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

from opweld.benchmarks.harness import forking, hardware
from opweld.benchmarks.harness.timing import wall_seconds
from opweld.benchmarks.reporting.table import markdown_table
from opweld.hf import accelerate
from opweld.hf.models import is_decoder, load_config, load_model, prompt_length, random_tokens

PROMPT_TOKENS, NEW_TOKENS = 512, 32


def seconds_of_calls(name: str, device: torch.device) -> tuple[float, float]:
    """Of `accelerate` with the first call, and of the next call. Making the model is not counted."""
    torch.manual_seed(0)
    model = load_model(name, device, torch.bfloat16)
    prompt = random_tokens(model, 1, prompt_length(model.config, None, PROMPT_TOKENS, spare=NEW_TOKENS))
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}

    def generate(model: torch.nn.Module = model) -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)  # type: ignore[operator]

    return wall_seconds(lambda: generate(accelerate(model)), 1, device), wall_seconds(generate, 1, device)


def _in_a_new_process(name: str, device: torch.device) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds_of_calls, name, device).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", nargs="?", default="llama-8b", help="default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    try:
        if not is_decoder(load_config(arguments.model)):
            raise ValueError(f"this needs a causal language model, and {arguments.model!r} is not one")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    lines = []
    with tempfile.TemporaryDirectory() as caches, forking.environment_with(forking.cache_variables(caches)):
        for process in ("First, with empty caches", "Second, with the first one's"):
            times = _in_a_new_process(arguments.model, torch.device(arguments.device))
            lines.append([process, *(f"{seconds:.2f} s" for seconds in times)])
    place = torch.cuda.get_device_name() if arguments.device == "cuda" else "the CPU"
    print(f"{arguments.model} in bfloat16 on {place}, with {hardware.cores()} cores: {NEW_TOKENS} new tokens\n")
    print(markdown_table(["Process", "accelerate and the first generate()", "The next"], lines))


if __name__ == "__main__":
    main()
