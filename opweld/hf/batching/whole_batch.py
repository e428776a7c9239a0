"""`generate_batch`: a list of prompts through a manager, to the end."""

import dataclasses
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.generation.continuous_batching.requests import GenerationOutput
from transformers.utils.logging import tqdm

from opweld.custom_ops.runtime.launch import power_of_two_above
from opweld.engine.memory import Limits
from opweld.hf.batching.manager import Manager
from opweld.hf.batching.results import Ticket

log = logging.getLogger("opweld")


def generate_batch(
    manager: Manager,
    inputs: Iterable[Sequence[int]],
    settings: dict[str, Any],
    has_timestamps: bool,
    shows_progress: bool,
    is_disposable: bool,
) -> dict[str, GenerationOutput]:
    """A manager that serves nothing else gets no more memory than these prompts can use."""
    prompts = {manager.new_id(): prompt for prompt in inputs}
    tickets = manager.prepare(prompts, False, has_timestamps, settings)
    if is_disposable:
        manager.engine.limits = _just_enough(manager.engine.limits, tickets)
    outputs: dict[str, GenerationOutput] = {}
    unsent, ids, most = deque(tickets), {ticket.id for ticket in tickets}, manager.max_unfinished
    manager.start()
    with tqdm(total=len(tickets), unit="request", disable=not shows_progress) as progress:
        while len(outputs) < len(tickets):
            room = most - (len(tickets) - len(unsent) - len(outputs))
            if room and unsent:
                manager.submit([unsent.popleft() for _ in range(min(room, len(unsent)))])
            output = manager.get_result()
            assert output
            if output.request_id in ids:  # A persistent manager may hold those of a call that was interrupted.
                outputs[output.request_id] = output
                progress.update(1)
    if failed := [output for output in outputs.values() if output.error is not None]:
        counts, first = (len(failed), len(outputs)), failed[0]
        log.error("opweld: %d of %d requests failed. %s did, since %s", *counts, first.request_id, first.error)
    # transformers puts a prompt's other samples before its own id.
    return {each: outputs[each] for ticket in tickets if ticket.id in prompts for each in (*ticket.samples, ticket.id)}


def _just_enough(limits: Limits, tickets: list[Ticket]) -> Limits:
    """In powers of two, so that a like load finds the CUDA graphs of this one. Each request has two pages to spare."""
    tokens = power_of_two_above(sum(ticket.request.max_length + 2 * limits.page_size for ticket in tickets))
    sequences = min(power_of_two_above(len(tickets)), limits.max_sequences)
    return dataclasses.replace(limits, cache_tokens=min(tokens, limits.cache_tokens or tokens), max_sequences=sequences)
