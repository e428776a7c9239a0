"""The `forward` of a text encoder, with its layers compiled and run on the real tokens alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from opweld.graph_passes import policy
from opweld.graph_passes.compat.torch_internals import without_recompile_limit
from opweld.graph_passes.options import Options
from opweld.hf.encoder import calls
from opweld.hf.encoder.attention import Unfit
from opweld.hf.encoder.finding import parameters_of
from opweld.hf.encoder.layers import PackedCall, run_layer
from opweld.hf.encoder.packing import Packing
from opweld.hf.encoder.probe import Plan, first_positions, plan_for
from opweld.hf.encoder.twin_internals import TWINS, install_recorders
from opweld.hf.methods import Method, original, replace_method, restore_method
from opweld.hf.steps import Compiled, Notices, prefill_options
from opweld.hf.survey import Survey, survey

_STORED = ("model", "options", "replaced", "parameters", "is_installed")
# The policy and Inductor decide by the sizes of the call that they compile. From this many hidden values every size
# rule is met, so such batches have code of their own, and a small first call does not slow them for good.
_LARGE = 1 << 23


class Encoder:
    """Stands in for a model's `forward`. Pickles name this module."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        Options.parse(options=options)
        self.model, self.options, self.parameters = model, dict(options), parameters_of(model)
        self.replaced: Method | None = None
        self.is_installed = False
        self._start()

    def _start(self) -> None:
        self._layer = Compiled(run_layer, prefill_options(self.options))
        self._whole = Compiled(_call, prefill_options(self.options))
        self._parsed = Options.parse(options=self.options)
        self._plans: dict[tuple[int, str], Plan | str] = {}
        self._notices = Notices(f"opweld.accelerate: {type(self.model).__name__}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model probes and compiles for itself."""
        return {name: vars(self)[name] for name in _STORED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def install(self) -> None:
        self.replaced = replace_method(self.model, "forward", self._forward)
        self.model._opweld_encoder, self.is_installed = self, True

    def uninstall(self) -> None:
        restore_method(self.model, "forward", self._forward, self.replaced)
        del self.model._opweld_encoder
        self.is_installed = False

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        forward, config = original(self.model, "forward", self.replaced), self.model.config
        inputs = dict(zip(self.parameters, args, strict=False)) | kwargs
        if not self.is_installed or len(inputs) != len(args) + len(kwargs):
            return forward(*args, **kwargs)
        as_tuple = calls.setting(inputs, config, "return_dict") is False
        if as_tuple:
            inputs["return_dict"] = True
        real = calls.real_tokens(inputs)
        output = forward(**inputs) if _is_recorded(self.model) else self._run(forward, inputs, real)
        if not isinstance(output, ModelOutput):
            return output
        if real is not None and inputs.get("attention_mask") is not None:
            calls.zero_padding(output, real)
        return output.to_tuple() if as_tuple else output

    def _run(self, forward: Method, inputs: dict[str, Any], real: Tensor | None) -> Any:
        model, config = self.model, self.model.config
        if TWINS.is_on and calls.wants_hidden_states(inputs, config):
            # Left to the call, they would be installed by a twin, which forgets that it has, or while Dynamo traces.
            for module in model.modules():
                if isinstance(module, PreTrainedModel) and module.can_record_outputs:
                    install_recorders(module)
        found = survey(model)
        if reason := self._obstacle(found, inputs):
            self._notices.give(f"a call is not accelerated, since {reason}")
            return forward(**inputs)

        state = (found.key, repr(vars(config)))
        if state not in self._plans:
            self._plans[state] = plan_for(model)
        plan = self._plans[state]
        with without_recompile_limit():
            if isinstance(plan, str):
                reason = plan
            elif real is None:
                reason = "its attention_mask does not have one entry for each token"
            elif not (reason := calls.obstacle_in(inputs, config, plan)):
                try:
                    return self._run_packed(forward, inputs, real, plan, found.key)
                except Unfit as unfit:
                    reason = str(unfit)
            self._notices.give(f"a call is compiled but does not skip its padding, since {reason}")
            return self._whole.under(found.key)(forward, inputs)

    def _obstacle(self, found: Survey, inputs: dict[str, Any]) -> str | None:
        if found.obstacle:
            return found.obstacle
        if self.replaced is not None:
            return "its forward had been replaced"
        if calls.setting(inputs, self.model.config, "output_attentions"):
            return "it has output_attentions=True"
        # A replaced `forward` is bound to its module, and would not run on the twin.
        modules = self.model.named_modules() if found.is_observed else ()
        replaced = next((name for name, module in modules if name and "forward" in vars(module)), None)
        return replaced and f"the forward of {replaced} is replaced"

    def _run_packed(self, forward: Method, inputs: dict[str, Any], real: Tensor, plan: Plan, key: int) -> Any:
        model, read = self.model, calls.labelled_tokens(inputs, plan, real)
        if plan.pools:
            read = first_positions(real) if read is None else read | first_positions(real)
        packing = Packing(real, read)
        if not packing.count:
            return forward(**inputs)
        if packing.keeps_padding and model.config._attn_implementation != "sdpa":
            # A padded position may see no token at all, and each implementation has its own answer to that.
            raise Unfit('its pooling or its loss reads padded positions, and its attention is not "sdpa"')
        is_large = packing.count * plan.width >= _LARGE
        # Dynamo would compile a single token apart.
        run = self._layer.under(hash((key, is_large))) if packing.count > 1 else run_layer
        trains = model.training or torch.is_grad_enabled()  # Layers may then be dropped, or run again.
        stays_packed = not trains and not calls.wants_hidden_states(inputs, model.config)
        call = PackedCall(packing, run, self._attends_by_kernel(real.device), plan.calls if stays_packed else 1)
        return call(model, plan.layers, inputs)

    def _attends_by_kernel(self, device: torch.device) -> bool:
        """In float32 the kernel has no tensor cores to use, and SDPA has."""
        options, kind = self._parsed, device.type
        if "attention" in options.disabled or options.policy == "always":
            return "attention" not in options.disabled
        if options.unfit_hardware(device):
            return False
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.model.dtype
        return dtype in policy.TENSOR_CORE_DTYPES


def _call(forward: Method, inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


def _is_recorded(model: Any) -> bool:
    """Whether the caller is making a graph of its own, in which the number of tokens cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    device = model.device
    return device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
