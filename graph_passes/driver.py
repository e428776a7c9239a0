"""Runs every rewrite over a Dynamo graph and the graphs nested in it."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Graph, GraphModule, Node

from opweld.graph_passes import capture, policy
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.graph_passes.matching import safety
from opweld.graph_passes.matching.calls import name_of, opweld_op
from opweld.graph_passes.matching.editor import Editor
from opweld.graph_passes.matching.effects import Effects
from opweld.graph_passes.matching.layouts import restore_layouts
from opweld.graph_passes.matching.match import Decline
from opweld.graph_passes.matching.normalize import normalize
from opweld.graph_passes.matching.rewrite import Rewrite
from opweld.graph_passes.matching.values import module_name, source_line, tensor
from opweld.graph_passes.options import Options
from opweld.graph_passes.report import Report
from opweld.graph_passes.rewrites import REWRITES
from opweld.graph_passes.rewrites.composites import inline_composites

# Higher-order ops that just run their graph. Others give theirs a meaning of its own: flex_attention's, for one,
# is inlined into a kernel.
_PLAIN_CALLERS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph", "wrap"})


def rewrite(module: GraphModule, options: Options) -> Report:
    """Fuses sites in place."""
    report = Report()
    with contextlib.ExitStack() as stack:
        # Within `checkpoint`, what our ops save on fake tensors would be counted, and then missed in the second run.
        with contextlib.suppress(RuntimeError):  # torch.func forbids all such hooks
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach))
        _Pass(options, report, rehearsal=False).run(module)
    return report


def rehearse(module: GraphModule, options: Options, report: Report) -> None:
    """Adds to `report` what `rewrite` would do, and leaves `module` as it is."""
    _Pass(options, report, rehearsal=True).run(module)


class _Pass:
    def __init__(self, options: Options, report: Report, *, rehearsal: bool) -> None:
        self.options, self.report, self.rehearsal = options, report, rehearsal

    def run(self, module: GraphModule) -> None:
        self.report.graphs += 1
        capture.hand_over(self.report)
        autocast = frozenset(device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
        self._visit(module, autocast, veto=None)

    def _visit(self, module: GraphModule, autocast: frozenset[str], veto: str | None) -> None:
        graph = copy.deepcopy(module.graph) if self.rehearsal else module.graph
        effects = Effects(graph, autocast)
        veto = veto or safety.graph_obstacle(graph)
        for child, caller in _children(module, graph):
            caller_name = getattr(caller.target, "__name__", caller.name)
            child_veto = None if caller_name in _PLAIN_CALLERS else f"it is inside {caller_name}"
            self._visit(child, effects.autocast_devices(caller), veto or child_veto)

        editor = Editor(graph, effects)
        normalize(editor)
        if not veto and "attention" not in self.options.disabled:
            inline_composites(editor, draws_as_eager_does=self.options.inductor.draws_as_eager_does)
        for rule in REWRITES:
            if rule.precision in (None, self.options.precision):
                self._apply(rule, editor, veto)
        restore_layouts(editor)
        if not self.rehearsal:
            graph.lint()
            module.recompile()

    def _apply(self, rule: Rewrite, editor: Editor, veto: str | None) -> None:
        if rule.kind in self.options.disabled:
            veto = policy.DISABLED
        if rule.prepare and not veto:
            rule.prepare(editor)
        settled: set[Node] = set()
        for anchor in [node for node in editor.graph.nodes if (name_of(node) or opweld_op(node)) in rule.anchors]:
            if anchor in settled or anchor not in editor.effects:
                continue
            try:
                match = rule.match(anchor, editor.effects)
                if match is None:
                    continue
                plan = safety.plan(match, editor.effects)
                settled |= plan.span
                must_draw_as_eager = match.draws and self.options.inductor.draws_as_eager_does
                if reason := veto or self._unprofitable(plan, editor.effects):
                    build = plan.match.build_for_torch
                    if reason == policy.PREFERS_TORCH and build and not must_draw_as_eager:
                        editor.replace(replace(plan, match=replace(plan.match, build=build)))
                    raise Decline(reason)
                if must_draw_as_eager:
                    raise Decline("it has dropout, and Inductor's fallback_random asks for eager's random numbers")
                names = list(map(module_name, plan.match.layers))
                editor.replace(plan)
            except Decline as decline:
                self.report.add_declined(rule.kind, source_line(anchor), str(decline))
            else:
                self.report.add_fused(rule.kind)
                self.report.in_fp8 += names
        if rule.finish and not veto:
            rule.finish(editor)

    def _unprofitable(self, plan: safety.Plan, effects: Effects) -> str | None:
        result = tensor(plan.match.results[0])
        device, profit = result.device, policy.unmeasured if is_sharded(result) else plan.match.profit
        autocast = device.type in effects.autocast_devices(plan.before)
        setting = policy.Setting(plan.match.dtype, autocast, self.options.capability(device))
        reason = profit(setting)  # asked under either policy, so that a rule cannot break on a GPU alone
        return None if self.options.policy == "always" else self.options.unfit_hardware(device) or reason


def _children(module: GraphModule, graph: Graph) -> Iterator[tuple[GraphModule, Node]]:
    """Each nested graph once, with a node that calls it."""
    callers = {node.target: user for node in graph.find_nodes(op="get_attr") for user in node.users}
    for name, child in module.named_children():
        if isinstance(child, GraphModule) and name in callers:
            yield child, callers[name]
