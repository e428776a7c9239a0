"""Towers and DeepStack under `torch.compile`."""

import types

import pytest
import torch
from transformers.models.qwen3_vl import modeling_qwen3_vl as modeling

import opweld
from opweld.hf.vision import stand_ins
from tests.graph_passes.harness import Recorder, assert_same_behaviour, check
from tests.hf.vision.support import tiny_vision_language_model

pytestmark = pytest.mark.newest


@pytest.fixture
def tower(device):
    return tiny_vision_language_model("qwen3_vl", device).model.visual


@pytest.fixture
def patches(randn, device):
    def arguments(*bounds):
        tables = tuple(randn(2, bounds[-1], 24, grad=False))
        return randn(bounds[-1], 48), torch.tensor(bounds, dtype=torch.int32, device=device), tables

    return arguments


def test_the_loop_over_images_is_one_call_with_a_gradient(tower, patches):
    recorder = Recorder()
    compiled = torch.compile(tower.blocks[0].attn, backend=recorder, fullgraph=True, dynamic=True)
    for bounds in ((0, 5, 12, 21), (0, 9)):
        assert_same_behaviour(compiled, tower.blocks[0].attn, patches(*bounds))
    assert len(recorder.graphs) == len(recorder.calls("varlen_attention")) == 1
    assert (recorder.fused["attention"], recorder.fused["rope"]) == (1, 1)
    assert tower.config._attn_implementation == "sdpa"


def test_the_boundaries_of_a_packed_text_are_not_the_images(tower, patches):
    text = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 12])) | {"max_length_q": 10}
    check(tower.blocks[0].attn, *patches(0, 5, 12), fused={"attention": 1, "rope": 1}, **text)


def test_attention_with_a_bias_keeps_its_loop(tower, patches, randn):
    recorder, bias = Recorder(False), {"position_bias": randn(1, 2, 6, 6, grad=False)}
    layer = tower.blocks[0].attn
    assert_same_behaviour(torch.compile(layer, backend=recorder), layer, patches(0, 6, 12), bias)
    assert recorder.graphs and not recorder.calls("varlen_attention")


def test_other_backends_and_declined_sites_keep_the_loop(tower, patches):
    layer, graphs = tower.blocks[0].attn, []
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(*patches(0, 5, 12))
    assert graphs and not any("opweld" in graph.code for graph in graphs)
    report = opweld.explain.on("sm_90")(layer, *patches(0, 5, 12))
    assert not report.fused["attention"]
    assert any(site.kind == "attention" and "float16" in site.reason for site in report.declined)


def test_deepstack_does_not_break_the_graph(randn, device):
    def program(hidden, mask, rows):
        return modeling.Qwen3VLTextModel._deepstack_process(None, hidden, mask, rows)

    mask = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1]], dtype=torch.bool, device=device)
    recorder = check(program, randn(2, 4, 8), mask, randn(4, 8), fused={})
    assert recorder.calls("cumsum")


def test_a_method_of_that_name_which_does_otherwise_is_traced_as_it_is(randn, device):
    class Model(torch.nn.Module):
        def _deepstack_process(self, hidden, mask, rows):
            return hidden.masked_scatter(mask[..., None], rows)

        def forward(self, *arguments):
            return self._deepstack_process(*arguments)

    module = types.ModuleType(Model.__module__)
    module.Model, own = Model, Model._deepstack_process
    stand_ins.stand_in(module)
    assert Model._deepstack_process is not own
    mask = torch.tensor([[0, 1, 1, 0]], dtype=torch.bool, device=device)
    assert not check(Model(), randn(1, 4, 8), mask, randn(2, 8), fused={}).calls("cumsum")
