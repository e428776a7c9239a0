"""The scheduler and its pages, against a device that stores in each slot the prefix that was computed there."""

import os
from array import array
from collections import Counter

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from opweld.engine.request import Request
from opweld.engine.scheduler import Scheduler
from opweld.engine.tables import Group, PageTables

pytestmark = pytest.mark.no_device

EOS = 0
FULL, SLIDING = Group(0, None), Group(0, 5)
GROUPS = [[FULL], [SLIDING], [SLIDING, FULL], [SLIDING, SLIDING, Group(1, None)], [Group(0, 1)], []]
# Few distinct tokens make shared prefixes common.
prompts = st.builds(lambda ones, rest: [1] * ones + rest, st.integers(1, 14), st.lists(st.integers(1, 2), max_size=10))


def next_token(prefix):
    return hash(prefix) % 7


class Simulation:
    """Runs a step ahead, as the engine does."""

    def __init__(self, groups=(FULL,), pages=64, page_size=4, max_tokens=64, max_sequences=8, has_states=False):
        self.tables = PageTables(groups, [pages] * len({group.pool for group in groups}), page_size)
        self.scheduler = Scheduler(self.tables, max_tokens, max_sequences, has_states)
        self.has_states, self.max_sequences = has_states, min(max_sequences, max_tokens)
        self.memory, self.states, self.drawn, self.unread = {}, {}, [], []
        self.requests, self.cancelled, self.computed = [], set(), 0
        self.weights = 0
        self.oldest_weights = {}
        """For each request: that of the weights, when it was last admitted."""

    def add(self, prompt, new):
        self.requests.append(request := Request(array("i", prompt), len(prompt) + new, eos=(EOS,)))
        self.scheduler.add(request)
        return request

    def step(self):
        step = self.scheduler.schedule()
        assert step.tokens == sum(chunk.end - chunk.start for chunk in step.chunks) <= self.scheduler.max_tokens
        assert step.chunks or self.unread or all(request.is_over for request in self.requests)
        self.states |= {sequence.slot: () if donor is None else self.states[donor] for sequence, donor in step.admitted}
        self.oldest_weights |= {sequence.request: self.weights for sequence, _ in step.admitted}
        texts = [self.text_of(chunk) for chunk in step.chunks]
        for chunk, text in zip(step.chunks, texts, strict=True):
            self.write(chunk, text)
        for chunk, text in zip(step.chunks, texts, strict=True):
            self.read(chunk, text)
        earlier, self.drawn = self.unread, list(map(next_token, texts))
        self.unread = [(chunk, token) for chunk, token in zip(step.chunks, self.drawn, strict=True) if chunk.samples]
        for chunk, token in earlier:
            if not (request := chunk.sequence.request).is_over:
                chunk.sequence.pending -= 1
                request.accept(token, 0.0)
                if request.is_over:
                    self.scheduler.remove(request)
        self.computed += step.tokens
        return step

    def finish(self):
        while not all(request.is_over for request in self.requests):
            self.step()

    def text_of(self, chunk):
        known = tuple(chunk.sequence.request.tokens[: chunk.end])
        return known if chunk.source is None else (*known, self.drawn[chunk.source])

    def place(self, sequence, index, position):
        page, slot = divmod(position, self.tables.page_size)
        assert page >= sequence.first_pages[index]
        return self.tables.groups[index].pool, sequence.pages[index][page - sequence.first_pages[index]], slot

    def write(self, chunk, text):
        sequence = chunk.sequence
        assert len(text) == chunk.end > chunk.start
        for index in range(len(self.tables.groups)):
            for position in range(chunk.start, chunk.end):
                value = index, text[: position + 1], self.oldest_weights[sequence.request]
                self.memory[self.place(sequence, index, position)] = value
        if self.has_states:
            assert self.states[sequence.slot] == text[: chunk.start]
            self.states[sequence.slot] = text

    def read(self, chunk, text):
        for index, group in enumerate(self.tables.groups):
            for position in range(max(chunk.start - (group.window or chunk.end) + 1, 0), chunk.end):
                value = index, text[: position + 1], self.oldest_weights[chunk.sequence.request]
                assert self.memory[self.place(chunk.sequence, index, position)] == value

    def check_the_books(self):
        running = self.scheduler.running.values()
        assert len({sequence.slot for sequence in running}) == len(running) <= self.max_sequences
        held = {
            (group.pool, page)
            for s in running
            for group, pages in zip(self.tables.groups, s.pages, strict=True)
            for page in pages
        }
        used = Counter(pool for pool, _ in held)
        assert all(pool.free == pool.size - used[index] for index, pool in enumerate(self.tables.pools))


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        groups=st.sampled_from(GROUPS),
        pages=st.integers(3, 24),
        page_size=st.sampled_from([1, 2, 4]),
        max_tokens=st.sampled_from([1, 5, 16, 64]),
        max_sequences=st.integers(1, 6),
        has_states=st.booleans(),
    )
    def start(self, groups, has_states, **sizes):
        self.simulation = Simulation(groups, has_states=has_states or not groups, **sizes)

    @stateful.rule(prompt=prompts, new=st.integers(1, 12), copies=st.integers(1, 3))
    def add(self, prompt, new, copies):
        for _ in range(copies):
            request = self.simulation.add(prompt, new)
            assert request.is_over == (not self.simulation.tables.fits_alone(len(prompt) + new - 1))

    @stateful.rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.simulation.step()
            self.simulation.check_the_books()

    @stateful.rule(which=st.integers(0, 20))
    def cancel(self, which):
        if live := [request for request in self.simulation.requests if not request.is_over]:
            (request := live[which % len(live)]).fail("cancelled")
            self.simulation.scheduler.remove(request)

    @stateful.rule()
    def change_the_weights(self):
        self.simulation.weights += 1
        self.simulation.scheduler.forget_prefixes()

    def teardown(self):
        if simulation := getattr(self, "simulation", None):
            simulation.finish()
            simulation.check_the_books()
            assert not simulation.scheduler.running
            assert not simulation.scheduler.waiting
            for request in simulation.requests:
                tokens, made = tuple(request.tokens), range(request.prompt_length, len(request.tokens))
                assert all(tokens[n] == next_token(tokens[:n]) for n in made)
                assert EOS not in tokens[:-1]
                assert request.error or tokens[-1] == EOS or len(tokens) == request.max_length


def test_every_request_reads_its_own_tokens_and_ends():
    examples = int(600 * float(os.environ.get("OPWELD_TEST_EFFORT", 1)))
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=25, deadline=None, derandomize=True, database=None
    )
    stateful.run_state_machine_as_test(Machine, settings=settings)


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("groups", [[FULL], [SLIDING, FULL]], ids=["full", "sliding"])
def test_the_samples_of_a_prompt_compute_its_whole_pages_once(groups, has_states):
    simulation = Simulation(groups, pages=200, has_states=has_states)
    for _ in range(8):
        simulation.add(list(range(1, 43)), 1)
    simulation.finish()
    assert simulation.computed == 40 + 8 * 2


def test_a_prefix_outlives_its_request_until_it_is_forgotten():
    simulation, costs = Simulation(), []
    for forgets in (False, False, True):
        if forgets:
            simulation.scheduler.forget_prefixes()
        simulation.add([1] * 17, 1)
        simulation.finish()
        costs.append(simulation.computed - sum(costs))
    assert costs == [17, 1, 17]


def test_a_window_runs_on_a_few_pages_however_long_the_sequence():
    simulation = Simulation([SLIDING], pages=3)
    request = simulation.add([1] * 500, 1)
    simulation.finish()
    assert (len(request.tokens), request.error) == (501, None)


def test_a_step_decodes_while_it_takes_in_a_prompt():
    simulation = Simulation(max_tokens=10)
    simulation.add([1, 2], 9).eos = ()
    simulation.step()
    simulation.add([2] * 20, 1)
    sizes = [[chunk.end - chunk.start for chunk in simulation.step().chunks] for _ in range(3)]
    assert sizes == [[1, 9], [1, 9], [1, 2]]


def test_the_youngest_request_is_preempted_and_goes_on():
    simulation = Simulation(pages=8)
    requests = [simulation.add([token], 28) for token in (1, 2, 3)]
    for request in requests:
        request.eos = ()
    simulation.finish()
    assert simulation.computed > 3 * 28
    assert [len(request.tokens) for request in requests] == [29] * 3
