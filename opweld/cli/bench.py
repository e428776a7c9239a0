"""`opweld bench`: time ops and models beside their baselines, or report saved results."""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opweld.benchmarks.harness import forking, hardware
from opweld.benchmarks.harness.schedule import Race, Settings, run_races
from opweld.benchmarks.reporting import results
from opweld.benchmarks.reporting.table import format_results, format_row
from opweld.cli.arguments import MODEL_HELP, Commands, add_count, output_file
from opweld.hf.configurations import (
    DIFFUSION_CONFIGURATIONS,
    SPEECH_CONFIGURATIONS,
    VISION_CONFIGURATIONS,
    VISION_LANGUAGE_CONFIGURATIONS,
)

# The rest is left for what the trials' estimates miss. Each is of a peak, and the peaks seldom meet.
_USABLE_MEMORY = 0.95
_WITHOUT_TOKENS = (
    *SPEECH_CONFIGURATIONS,
    *VISION_CONFIGURATIONS,
    *VISION_LANGUAGE_CONFIGURATIONS,
    *DIFFUSION_CONFIGURATIONS,
)
_TASKS = (
    "prefill, prefill-fp8, decode, verify, generate, train, loss, lora, lora-autocast, lora-loss, lora-packed, "
    "transcribe, encode, images, first-token or denoise"
)


def add_parser(commands: Commands) -> None:
    chart = argparse.ArgumentParser(add_help=False)
    chart.add_argument("--chart", type=_chart_file, metavar="FILE", help="draw the speed-ups as .png or .svg")
    chart.add_argument("--json", type=output_file, metavar="FILE", help="save every figure, row by row as it comes")

    run = argparse.ArgumentParser(add_help=False, parents=[chart])
    run.add_argument("--profile", action="store_true", help="record each contender's kernels")
    add_count(run, "--rounds", "samples per contender", 5)
    add_count(run, "--jobs", "processes compiling at once (default: one a core)")
    add_count(run, "--timeout", "seconds after which a silent process is given up", 900)
    run.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the harness out")

    parser = commands.add_parser("bench", help="time ops and models beside their baselines")
    kinds = parser.add_subparsers(title="benchmarks", metavar="KIND", required=True)

    ops = kinds.add_parser("ops", parents=[run], help="single ops, by device time")
    ops.add_argument(
        "selectors",
        nargs="*",
        metavar="OP[:WORKLOAD[:forward|backward]]",
        help="each part may be a glob (default: all)",
    )
    ops.add_argument("--no-errors", action="store_true", help="skip the comparison with the reference in float64")
    ops.set_defaults(run=_run_ops)

    models = kinds.add_parser("models", parents=[run], help="whole models against the strongest baseline")
    models.add_argument(
        "selectors",
        nargs="*",
        metavar="MODEL[:TASK[:BATCHxTOKENS]]",
        help=f"TASK is {_TASKS}; MODEL is {', '.join([MODEL_HELP, *_WITHOUT_TOKENS])}",
    )
    add_count(models, "--tokens", "the prompt's length (default: by task)")
    add_count(models, "--batch", "sequences per call (default: by task)")
    models.add_argument(
        "--all-baselines", action="store_true", help="in the default rows, also race those known to be slower"
    )
    models.add_argument("--eager", action="store_true", help="time the uncompiled model too")
    models.add_argument("--liger", action="store_true", help="time the model with Liger's patches too")
    models.add_argument(
        "--variant",
        type=_backend_options,
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="also time opweld with these options, such as opweld.disable=norm,rope; may be repeated",
    )
    models.add_argument(
        "--weights",
        action="append",
        default=[],
        metavar="FORMAT",
        help="also time opweld with the layers rounded to this format, such as int4; may be repeated",
    )
    models.set_defaults(run=_run_models)

    text = argparse.ArgumentParser(add_help=False)
    text.add_argument("model", metavar="MODEL", help="a hub name, or a folder with a model and its tokenizer")
    text.add_argument("--text", type=Path, required=True, metavar="FILE", help="the text to predict, in UTF-8")
    add_count(text, "--tokens", "per window", 2048)
    add_count(text, "--windows", "use only the first so many")
    for name, what in (("caches", "KV cache"), ("weights", "weight")):
        summary = f"each {what} format's size, and the perplexity of a model with it"
        kinds.add_parser(name, parents=[text], help=summary).set_defaults(run=_run_formats, formats=name)

    report = kinds.add_parser("report", parents=[chart], help="merge saved results into one table and chart")
    report.add_argument(
        "files", nargs="+", type=Path, metavar="JSON", help="a later file's row replaces an earlier one"
    )
    report.set_defaults(run=_run_report)


def _run_ops(arguments: argparse.Namespace) -> int:
    from opweld.benchmarks.harness.op_trials import op_races

    device = _device(arguments)
    forking.start_server([op_races.__module__])
    races = op_races(arguments.selectors, hardware.describe(device), device)
    return _measure(races, device, arguments, errors=not arguments.no_errors)


def _run_models(arguments: argparse.Namespace) -> int:
    device = _device(arguments)
    forking.start_server(["opweld.benchmarks.harness.model_imports"])

    from opweld.benchmarks.harness import contenders
    from opweld.benchmarks.harness.model_trials import Request, model_races

    more = [*map(contenders.variant, arguments.variant), *map(contenders.quantized, arguments.weights)]
    more += [contenders.EAGER] * arguments.eager + [contenders.LIGER] * arguments.liger
    if arguments.liger and contenders.missing_package(contenders.LIGER.module):
        raise ValueError("timing Liger needs the package liger-kernel")
    request = Request(arguments.rounds, arguments.batch, arguments.tokens, more, arguments.all_baselines)
    return _measure(model_races(arguments.selectors, request, hardware.describe(device), device), device, arguments)


def _run_formats(arguments: argparse.Namespace) -> int:
    from opweld.benchmarks.accuracy import quality

    model, windows = quality.load_with_text(arguments.model, arguments.text, arguments.tokens)
    windows = windows[: arguments.windows]
    print(f"{arguments.model} in {model.dtype} on {model.device}: {len(windows)} windows of {arguments.tokens} tokens")
    measure = quality.measure_caches if arguments.formats == "caches" else quality.measure_weights
    print(f"\n{quality.format_qualities(measure(model, windows))}")
    return 0


def _run_report(arguments: argparse.Namespace) -> int:
    rows = results.load(arguments.files)
    if not rows:
        raise ValueError("the files hold no results")
    _show(rows, arguments.chart)
    if arguments.json:
        results.save(rows, arguments.json)
    return 0


def _device(arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("benchmarks need a CUDA device, and torch finds none (`opweld bench report` needs none)")
    return torch.device(arguments.device)


def _measure(races: Sequence[Race], device: torch.device, arguments: argparse.Namespace, errors: bool = False) -> int:
    if arguments.chart:
        importlib.import_module("matplotlib")  # If it is missing, say so before the run and not after.
    settings = Settings(
        cores=hardware.cores(),
        processes=arguments.jobs or hardware.cores(),
        memory_bytes=int(_USABLE_MEMORY * hardware.free_bytes(device)),
        rounds=arguments.rounds,
        timeout=arguments.timeout,
        measures_errors=errors,
        profiles=arguments.profile,
    )
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr, flush=True)

    order = [race[0].row.name for race in races]
    rows: list[results.Row] = []
    for row in run_races(races, settings, progress):
        rows = sorted([*rows, row], key=lambda each: order.index(each.name))
        progress(f"{len(rows)} of {len(races)} timed. {format_row(row)}")
        if arguments.json:
            results.save(rows, arguments.json)
    _show(rows, arguments.chart)
    return 1 if any(row.failed for row in rows) else 0


def _show(rows: Sequence[results.Row], chart: Path | None) -> None:
    print(format_results(rows))
    if chart:
        from opweld.benchmarks.reporting.chart import draw

        draw(rows).savefig(chart, dpi=150, bbox_inches="tight")


def _chart_file(text: str) -> Path:
    path = output_file(text)
    if path.suffix not in (".png", ".svg"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png or .svg")
    return path


def _backend_options(text: str) -> dict[str, Any]:
    options = {}
    for setting in text.split() or [text]:
        key, _, value = setting.partition("=")
        if not (key and value):
            raise argparse.ArgumentTypeError(f"{setting!r} is not KEY=VALUE")
        try:
            options[key] = json.loads(value)  # Inductor's options are booleans and numbers.
        except json.JSONDecodeError:
            options[key] = value
    return options
