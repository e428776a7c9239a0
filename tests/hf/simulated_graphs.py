"""Stands in for CUDA graphs on a CPU, so that all of the step runner but the driver's part is run."""

import contextlib
import types

import torch

from opweld.graph_passes.cudagraphs import stepping, stream_capture


class SimulatedGraph:
    """A capture runs nothing, and a replay runs on the tensors and sizes that were captured."""

    capturing = None

    def __init__(self, function):
        self.outputs, SimulatedGraph.capturing = [], self
        function()

    def replay(self):
        self.outputs[:] = self.code(*self.arguments)

    def pool(self):
        return "pool"

    @classmethod
    def capture(cls, function, device, pool):
        graph = cls(function)
        return graph, graph.outputs

    @classmethod
    def launching(cls, code):
        def launch(*arguments):
            graph, cls.capturing = cls.capturing, None
            if graph is None:
                return code(*arguments)
            graph.code, graph.arguments = code, arguments
            return graph.outputs

        return launch


class Replaying:
    """A `Recorder` whose steps go on to the step runner."""

    def __init__(self, recorder):
        self.recorder, self.rewrite_options = recorder, recorder.rewrite_options

    def __call__(self, module, inputs, options=None, **_):
        self.recorder(module, inputs)
        # As Inductor does. To copy the number from the host would spoil a capture.
        for node in module.graph.find_nodes(op="call_function", target=torch.tensor):
            if isinstance(node.args[0], int | float):
                node.target, node.args = torch.full, ((), *node.args)
        module.recompile()
        code = SimulatedGraph.launching(module.forward)
        if not (options or {}).get("triton.cudagraphs"):
            return code
        return stepping.compile_as_step(lambda *_: code, lambda compiler, *rest: compiler(*rest), module, inputs)


def simulate(monkeypatch, recorder, device):
    """On a GPU the graphs are real."""
    recorder.functionalize = False
    monkeypatch.setattr("opweld.hf.steps.backend", Replaying(recorder))
    monkeypatch.setattr(stepping, "recording_left_to_us", lambda: contextlib.nullcontext(["approved"]))
    if device == "cpu":
        monkeypatch.setattr(stepping, "DEVICES", ("cpu",))
        monkeypatch.setattr(stepping, "current_stream_handle", lambda _: 0)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=0))
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: "pool")
        for name in ("by_torch", "by_driver"):
            monkeypatch.setattr(stream_capture, name, SimulatedGraph.capture)
