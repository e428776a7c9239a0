import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import opweld
from opweld.graph_passes.tied_gradient import add_to_used_rows
from tests.graph_passes.harness import ALWAYS, Recorder, assert_same_behaviour, cases, check

SPELLINGS = {
    "plain": lambda ids, table: F.embedding(ids, table),
    "padding": lambda ids, table: F.embedding(ids, table, padding_idx=-2),
    "by frequency": lambda ids, table: F.embedding(ids.int(), table, 0, scale_grad_by_freq=True),
    "tied": lambda ids, table: F.embedding(ids, table) @ table.T,
    "scaled in place": lambda ids, table: F.embedding(ids, table).mul_(3),
}


@pytest.fixture
def operands(randn, device):
    return torch.tensor([[0, 5, 5], [6, 2, 5]], device=device), randn(7, 8)


@pytest.mark.parametrize("program", **cases(SPELLINGS))
def test_spellings(program, operands):
    check(program, *operands, fused={"embedding": 1})


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"sparse": True}], ids=str)
def test_other_lookups_are_declined(option, operands):
    (site,) = opweld.explain(lambda ids, table: F.embedding(ids, table, **option), *operands).declined
    assert "max_norm, or a sparse" in site.reason


def test_a_frozen_table_is_no_site(operands):
    assert not opweld.explain(SPELLINGS["plain"], operands[0], operands[1].detach()).matched


@pytest.mark.parametrize("index", [-1, 7])
def test_an_index_out_of_range_still_fails(index):
    """On the CPU, since a failed assertion would end a GPU's context."""
    recorder, table = Recorder(), torch.ones(7, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="out of range"):
        torch.compile(SPELLINGS["plain"], backend=recorder)(torch.tensor([index]), table)
    assert recorder.fused == {"embedding": 1}


@pytest.mark.parametrize("settings", [(None, False), (-2, False), (0, True)], ids=str)
@pytest.mark.parametrize("ids", [[[0, 5, 5], [6, 2, 5]], [-1, 0, 7, 6, 9], []], ids=str)
def test_updating_the_used_rows_is_adding_the_whole_gradient(ids, settings, randn, device):
    ids = torch.tensor(ids, dtype=torch.int32, device=device)
    total, call = randn(7, 8, grad=False), (randn(*ids.shape, 8, grad=False), ids, 7, *settings)
    assert torch.equal(add_to_used_rows(total, *call), total + torch.ops.opweld.embedding_backward(*call))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.newest
def test_a_tied_table_s_gradient_is_updated_in_place(dynamic, operands):
    def program(ids, table):
        return F.linear(F.embedding(ids, table, padding_idx=2), table)

    ids, table = operands[0], torch.nn.Parameter(operands[1])
    # On a GPU, Inductor pads a product if that happens to time faster, and then returns a slice of it.
    compiled = torch.compile(program, backend="opweld", options=ALWAYS | {"shape_padding": False}, dynamic=dynamic)
    _, (_, backward) = run_and_get_code(lambda: compiled(ids, table).sum().backward())
    assert "searchsorted" in backward and "addmm" not in backward  # only `add_to_used_rows` searches
    assert_same_behaviour(compiled, program, (ids, table))
