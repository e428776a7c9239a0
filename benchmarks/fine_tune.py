"""Whether training under opweld follows eager's loss: `python -m opweld.benchmarks.fine_tune MODEL TEXT_FILE`."""

import argparse
import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.benchmarks.accuracy.quality import load_with_text
from opweld.benchmarks.reporting.table import markdown_table
from opweld.graph_passes.recording import recorded_rewrites
from opweld.hf.configurations import CONFIGURATIONS
from opweld.hf.models import default_placement, load_model

STEPS, WINDOW, LEARNING_RATE = 200, 256, 5e-5
BYTES_IN_A_WINDOW = 2048
_LINES = 10


def losses_of(
    model: Any, windows: Tensor, steps: int, prepare: Callable[[Any], Any] = lambda step: step, warm_up: int = 0
) -> list[float]:
    """Trains a float32 copy with AdamW, a window at a step. On a GPU it computes in bfloat16, under autocast.

    The learning rate rises linearly for `warm_up` steps. Dropout is off, since no compiler draws eager's numbers.
    """
    trained = copy.deepcopy(model).float().eval()

    def loss_of(window: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=window.is_cuda):
            return F.cross_entropy(trained(window[None, :-1], use_cache=False).logits.flatten(0, 1).float(), window[1:])

    step = prepare(loss_of)
    optimizer, losses = torch.optim.AdamW(trained.parameters(), LEARNING_RATE), []
    for index in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((index + 1) / max(warm_up, 1), 1)
        loss = step(windows[index % len(windows)].clone())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def format_losses(eager: Sequence[float], ours: Sequence[float]) -> str:
    span, lines = -(-len(eager) // _LINES), []
    for first, count in [*((first, span) for first in range(0, len(eager), span)), (0, len(eager))]:
        expected, actual = eager[first : first + count], ours[first : first + count]
        gap = max(abs(a - b) for a, b in zip(expected, actual, strict=True))
        steps = f"{first + 1} to {first + len(expected)}"
        lines.append([steps, f"{fmean(expected):.4f}", f"{fmean(actual):.4f}", f"{gap:.1e}"])
    return markdown_table(["Steps", "Eager's mean loss", "opweld's", "Largest gap in a step"], lines)


def load_from_scratch(name: str, text: Path) -> tuple[Any, Tensor]:
    """A named configuration has no tokenizer, so it learns the text's bytes. A step has rows enough for FP8 to pay."""
    tokens, length = torch.tensor(list(text.read_bytes())), BYTES_IN_A_WINDOW + 1
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} bytes, fewer than one window of {length}")
    torch.manual_seed(0)
    # Weights drawn in bfloat16 lie on ties of FP8's rounding, which the smallest update then tips a whole step.
    model = load_model(name, default_placement()[0], torch.float32)
    return model, tokens.to(model.device).unfold(0, length, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("text", metavar="TEXT_FILE", type=Path)
    parser.add_argument("--precision", choices=["fp8"], help="the option opweld.precision")
    parser.add_argument("--warm-up", type=int, default=0, metavar="STEPS", help="of the learning rate (default: none)")
    arguments = parser.parse_args()
    from_scratch = arguments.model in CONFIGURATIONS
    try:
        load = load_from_scratch if from_scratch else partial(load_with_text, length=WINDOW)
        model, windows = load(arguments.model, arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with recorded_rewrites() as report:
        options = {"opweld.policy": "always"} if not from_scratch else {}
        options |= {"opweld.precision": arguments.precision}
        compile = partial(torch.compile, backend="opweld", options=options)
        ours = losses_of(model, windows, STEPS, compile, arguments.warm_up)
    table = format_losses(losses_of(model, windows, STEPS, warm_up=arguments.warm_up), ours)
    print(f"{arguments.model} on {model.device.type}\n\n{report}\n\n{table}")


if __name__ == "__main__":
    main()
