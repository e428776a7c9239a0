"""`opweld generate --prompts`: answer a file of prompts on the engine, and write each result as it ends."""

import argparse
import sys
import time
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from tqdm import tqdm

import opweld
from opweld.cli.prompt_file import Prompt, read_prompts
from opweld.cli.result_file import Write, writing_results
from opweld.cli.text_model import encode, load_text_model
from opweld.hf.serving.served import Served, serving
from opweld.hf.serving.text import CONTEXT_TOKENS, StopFilter, decode

IN_FLIGHT = 2048
"""Several batches' worth, so that the engine is never short of work. The rest of the file stays on the disk."""
_PATIENCE_SECONDS = 0.5


class Ledger:
    """Which samples of which lines have a result. It takes a dozen bytes a line."""

    def __init__(self, prompts: Iterable[Prompt], options: Sequence[object]) -> None:
        """A result counts only if it was made from the same line, with the same `options`."""
        self._salt = zlib.crc32(repr(options).encode())
        self._checksums, self._ends = array("I", [0]), array("Q", [0])
        for prompt in prompts:
            for _ in range(len(self._ends), prompt.line):  # blank lines
                self._note(0, 0)
            self._note(prompt.checksum, prompt.samples)
        self._is_done = bytearray(self._ends[-1])

    def _note(self, checksum: int, samples: int) -> None:
        self._checksums.append(checksum)
        self._ends.append(self._ends[-1] + samples)

    @property
    def counts(self) -> tuple[int, int]:
        """Of the results that there are, and of those that there should be."""
        return self._is_done.count(1), len(self._is_done)

    def checksum(self, line: int) -> str:
        return f"{self._checksums[line] ^ self._salt:08x}"

    def missing(self, prompt: Prompt) -> list[int]:
        if prompt.line >= len(self._ends) or self._checksums[prompt.line] != prompt.checksum:
            raise ValueError(f"line {prompt.line} of the prompts has changed during the run")
        start = self._ends[prompt.line - 1]
        return [sample for sample in range(prompt.samples) if not self._is_done[start + sample]]

    def take(self, result: Any) -> None:
        match result:
            case {"line": int(line), "sample": int(sample), "checksum": str(checksum)} if line > 0 and sample >= 0:
                is_known = line < len(self._ends) and self._ends[line - 1] + sample < self._ends[line]
                if not is_known or checksum != self.checksum(line):
                    raise ValueError(
                        f"was made with another line {line} of the prompts, another model or other options"
                    )
                self._is_done[self._ends[line - 1] + sample] = 1
            case _:
                raise ValueError("is not a result of opweld generate")


@dataclass(frozen=True)
class _Job:
    prompt: Prompt
    sample: int
    tokens: list[int]
    settings: dict[str, Any]


class _Run:
    def __init__(self, arguments: argparse.Namespace, served: Served, ledger: Ledger, write: Write, bar: Any) -> None:
        self.arguments, self.served, self.ledger, self.write, self.bar = arguments, served, ledger, write, bar
        self.in_flight: dict[str, _Job] = {}
        self.failures = self.tokens = 0

    def answer_all(self) -> None:
        try:
            for job in self._jobs():
                self._collect(leaving=IN_FLIGHT - 1)
                self.in_flight[key := f"{job.prompt.line}.{job.sample}"] = job
                self.served.submit(key, job.tokens, job.settings)
            self._collect(leaving=0)
        except KeyboardInterrupt:
            self._collect(leaving=IN_FLIGHT)
            raise

    def _jobs(self) -> Iterator[_Job]:
        for prompt in read_prompts(self.arguments.prompts):
            if not (samples := self.ledger.missing(prompt)):
                continue
            settings = prompt.settings | ({"do_sample": False} if self.arguments.greedy else {})
            try:
                tokens = encode(self.served.tokenizer, prompt.content, self.arguments.chat)
                settings["max_new_tokens"] = self.served.length_for(tokens, settings)
            except (ValueError, TypeError, TemplateError) as error:
                self._fail(prompt, str(error), len(samples))
                continue
            for sample in samples:
                seed = {"seed": (settings["seed"] + sample) % 2**63} if "seed" in settings else {}
                yield _Job(prompt, sample, tokens, settings | seed)

    def _collect(self, leaving: int) -> None:
        """Writes the results that are ready, and waits for more while over so many are in flight."""
        while True:
            must_wait = len(self.in_flight) > leaving
            if output := self.served.manager.get_result(timeout=_PATIENCE_SECONDS if must_wait else 0):
                self._finish(self.in_flight.pop(output.request_id), output)
            elif error := self.served.fatal_error:
                raise RuntimeError("the engine has stopped; the results so far are kept") from error
            elif not must_wait:
                return

    def _finish(self, job: _Job, output: Any) -> None:
        if output.error is not None:
            if not self.served.fatal_error:
                self._fail(job.prompt, output.error, 1)
            return
        prompt, tokens, stop = job.prompt, output.generated_tokens, StopFilter(job.settings.get("stop", ()))
        continues = isinstance(prompt.content, str) and not self.arguments.chat
        text = stop.cut(decode(self.served.tokenizer, tokens, job.tokens[-CONTEXT_TOKENS:] if continues else ()))
        is_cut_short = len(tokens) == job.settings["max_new_tokens"] and tokens[-1] not in self.served.end_tokens
        self.write(
            {"line": prompt.line}
            | ({} if prompt.id is None else {"id": prompt.id})
            | {
                "sample": job.sample,
                "text": text,
                "finish_reason": "length" if is_cut_short and not stop.has_stopped else "stop",
                "prompt_tokens": len(job.tokens),
                "completion_tokens": len(tokens),
                "checksum": self.ledger.checksum(prompt.line),
            }
        )
        self.tokens += len(tokens)
        self.bar.update()

    def _fail(self, prompt: Prompt, reason: str, samples: int) -> None:
        self.bar.write(f"opweld: {self.arguments.prompts}, line {prompt.line} failed: {reason}", file=sys.stderr)
        self.failures += samples
        self.bar.update(samples)


def answer_file(arguments: argparse.Namespace) -> int:
    names = ("model", "dtype", "weights", "cache", "chat", "greedy", "max_new_tokens")
    ledger = Ledger(read_prompts(arguments.prompts), [getattr(arguments, name) for name in names])
    if not ledger.counts[1]:
        raise ValueError(f"{arguments.prompts} has no prompts")
    with writing_results(arguments.output, ledger.take if arguments.resume else None) as write:
        done, total = ledger.counts
        if done == total:
            print(f"{arguments.output} has all {total} results already", file=sys.stderr)
            return 0
        model, tokenizer = load_text_model(arguments)
        opweld.accelerate(model, cache=arguments.cache)
        print("Compiling...", file=sys.stderr)
        with (
            serving(arguments.model, model, tokenizer, arguments.max_new_tokens) as served,
            tqdm(total=total, initial=done, unit=" results", smoothing=0) as bar,
        ):
            run, start = _Run(arguments, served, ledger, write, bar), time.perf_counter()
            run.answer_all()
            seconds = time.perf_counter() - start
    summary = f"{total - run.failures} of {total} results; {run.tokens} tokens out in {seconds:.1f} s"
    print(f"{summary}, {run.tokens / seconds:.0f} tokens/s", file=sys.stderr)
    return 1 if run.failures else 0
