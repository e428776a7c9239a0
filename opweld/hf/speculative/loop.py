"""The loop of speculative generation. The host reads each round's tokens while the device runs the next."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opweld.graph_passes.compat.cuda_graph_internals import cuda_graphs_in_this_thread
from opweld.graph_passes.cudagraphs.fetching import fetch
from opweld.hf.cache import room_after
from opweld.hf.generation.inputs import prefill
from opweld.hf.module_internals import gradient_hooks_set_aside
from opweld.hf.speculative import refusals
from opweld.hf.speculative.drafters import NGRAMS
from opweld.hf.speculative.rounds import Rounds
from opweld.hf.speculative.settings import Settings, checks
from opweld.hf.speculative.transcript import Speculation, Transcript
from opweld.hf.steps import Compiled, Notices, compiled_step, prefill_options, turn
from opweld.hf.survey import survey
from opweld.hf.windows import window_settings

# The drafter's prefill is a token shorter, and a length of 1 would be compiled for on its own.
_SHORTEST_PROMPT = 3


class Speculator:
    """What `opweld.speculate` returns. It keeps its caches, and so its CUDA graph, from call to call."""

    def __init__(self, model: Any, drafter: Any, drafts: int, format: str, options: Mapping[str, Any]) -> None:
        if drafter is None or isinstance(drafter, str):
            if drafter != NGRAMS:
                raise checks.refuse("the drafter", repr(drafter), f"a model, an MTPHead or {NGRAMS!r}")
            drafter = None
        refusals.check_pair(model, drafter, drafts, format, options)
        self._model, self._drafter, self._drafts, self._format = model, drafter, drafts, format
        self._kept: tuple[tuple[Any, ...], Rounds] | None = None
        self._prefill = Compiled(prefill, prefill_options(options), dynamic=False)
        self._round = compiled_step(Rounds.run, options)
        self._notices = Notices("opweld.speculate")
        cuda_graphs_in_this_thread()

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, streamer: Any = None, **settings: Any
    ) -> Speculation:
        """Continue a batch of prompts, padded on the left.

        settings: max_new_tokens, max_cache_len, do_sample, temperature, top_k, top_p, repetition_penalty, eos_token_id
        and pad_token_id, as in transformers, and frequency_penalty and presence_penalty. Those not given come from the
        model's `generation_config`.
        """
        parsed = Settings.of(self._model, settings)
        refusals.check_call(self._model, self._drafter, input_ids, attention_mask, parsed.max_new_tokens)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask != 0
        with turn(), torch.inference_mode(False), torch.no_grad(), gradient_hooks_set_aside(self._model):
            transcript = Transcript(input_ids, parsed, streamer)
            padding = (max(self._drafts + 1, _SHORTEST_PROMPT, mask.shape[1]) - mask.shape[1], 0)
            self._continue(F.pad(input_ids.long(), padding), F.pad(mask.long(), padding), transcript)
            return transcript.close()

    def _continue(self, tokens: Tensor, mask: Tensor, transcript: Transcript) -> None:
        batch, length = tokens.shape
        found = survey(torch.nn.ModuleDict({"model": self._model, "drafter": self._drafter}))
        if obstacle := found.obstacle:
            self._notices.give(f"a call is not compiled, since {obstacle}")
        read_prompt = prefill if obstacle else self._prefill.under(found.key)
        run_round = Rounds.run if obstacle else self._round.under(found.key)
        # The last round may run past the end, and one more is under way before the host knows of it.
        settings, overrun = transcript.settings, 2 * (self._drafts + 1)
        places = max(room_after(length, length + settings.max_new_tokens), settings.least_capacity) + overrun
        rounds = self._rounds_for(batch, found.key, places)
        transcript.add_first(rounds.start(tokens, mask, settings, read_prompt)[:, 0].tolist())
        running, report = set(range(batch)), None
        while transcript.running:
            for row in running - transcript.running:
                rounds.progress.finished[row].fill_(True)
            running = set(transcript.running)
            rounds.make_room(length + max(transcript.moves) + overrun)
            rounds.chooser.refresh()
            earlier, report = report, fetch(run_round(rounds))
            if earlier:
                transcript.add_round(earlier().tolist())

    def _rounds_for(self, batch: int, key: int, places: int) -> Rounds:
        configs = [each.config for each in (self._model, self._drafter) if hasattr(each, "config")]
        purpose = (batch, key, *(setting for config in configs for setting in window_settings(config)))
        if self._kept is None or self._kept[0] != purpose:
            self._kept = None  # before another is allocated
            self._kept = (purpose, Rounds(self._model, self._drafter, self._drafts, self._format, batch, places))
        rounds = self._kept[1]
        if rounds.keeps_rows_together:
            self._notices.give("all rows keep to the slowest, since the model or its drafter needs one length for them")
        rounds.make_room(places)
        return rounds
