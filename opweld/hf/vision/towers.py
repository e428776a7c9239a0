"""Runs the layers of a model's towers compiled, one by one, for images of every size and number.

What lies around the layers works out positions and windows from each image's size. That runs as it is.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from opweld.graph_passes.compat.torch_internals import maybe_mark_dynamic
from opweld.graph_passes.options import Options
from opweld.hf.encoder.twin_internals import TWINS, for_compiling, is_recorder, with_attention
from opweld.hf.module_internals import hooks_of
from opweld.hf.steps import Compiled, Notices, log, prefill_options
from opweld.hf.survey import Survey, survey
from opweld.hf.training.layer_internals import TracingError
from opweld.hf.vision import attention, packing
from opweld.hf.vision.attention import Sequences, Unfit
from opweld.hf.vision.packing import MASK, Arguments

AttentionInterface.register(attention.NAME, attention.attend)


def decoder_of(model: Any) -> nn.Module | None:
    """The language model within a model that takes more than text."""
    if model.config.is_encoder_decoder or model.config.get_text_config(decoder=True) is model.config:
        return None
    return None if (decoder := model.get_decoder()) is model else decoder


class Towers:
    """Keeps what has been learnt and compiled from one call to the next."""

    def __init__(self, options: Mapping[str, Any], notices: Notices) -> None:
        self.options, self.notices = Options.parse(options=options), notices
        self.compiled = Compiled(_run, prefill_options(options), fullgraph=True)
        self.untraceable: dict[int, str] = {}
        self.unpackable: dict[tuple[int, str], str | None] = {}

    @contextlib.contextmanager
    def standing_in(self, model: Any, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """For calls without gradients. `is_wanted` is asked whenever a tower runs."""
        decoder = decoder_of(model)
        with contextlib.ExitStack() as stack:
            visit = _Visit(self, is_wanted)
            for module, run in _parts(model, decoder, visit) if decoder else ():
                if "forward" not in vars(module):
                    vars(module)["forward"] = _StandIn(module, run, visit).forward
                    stack.callback(vars(module).pop, "forward")
                elif isinstance(module, GradientCheckpointingLayer):
                    visit.decline("another library has replaced its forward")
            yield


def _parts(module: nn.Module, decoder: nn.Module, visit: "_Visit") -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield child, visit.run_layer
        elif type(child) in (nn.Conv2d, nn.Conv3d):
            yield child, _embed_patches
        elif child is not decoder:
            yield from _parts(child, decoder, visit)


class _StandIn:
    replaced = None
    """Tells `survey` that no one else's `forward` lies beneath."""

    def __init__(self, module: nn.Module, run: Callable[..., Any], visit: "_Visit") -> None:
        self.module, self.run, self.visit = module, run, visit

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = self.run if not torch.compiler.is_compiling() and self.visit.is_on() else type(self.module).forward
        return run(self.module, *args, **kwargs)


def _embed_patches(conv: Any, input: Tensor) -> Tensor:
    """A kernel as large as its input is a linear layer, which needs no plan for each number of patches."""
    is_whole = tuple(input.shape[2:]) == conv.kernel_size and conv.groups == 1 and type(conv.weight) is nn.Parameter
    if not is_whole or set(conv.padding) != {0} or set(conv.dilation) != {1}:
        return type(conv).forward(conv, input)
    return F.linear(input.flatten(1), conv.weight.flatten(1), conv.bias)[(..., *[None] * len(conv.kernel_size))]


class _Visit:
    """The towers' work within one `generate()`."""

    def __init__(self, towers: Towers, is_wanted: Callable[[], bool]) -> None:
        self._towers, self._is_wanted, self._thread = towers, is_wanted, threading.get_ident()
        self._configs = with_attention(attention.NAME)
        self._latest: tuple[Any, torch.Size, Sequences] | None = None
        """All layers of a tower get the same mask, and to read it the host must wait."""

    def is_on(self) -> bool:
        return threading.get_ident() == self._thread and not torch.is_grad_enabled() and self._is_wanted()

    def decline(self, reason: str) -> None:
        self._towers.notices.give(f"a layer outside the decoder is not compiled, since {reason}")

    def run_layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        found, untraceable = survey(layer), None
        try:
            arguments = packing.by_name(layer, args, kwargs)
            self._check(layer, found, next(iter(arguments.values())))
        except Unfit as unfit:
            self.decline(str(unfit))
        else:
            try:
                return self._run_compiled(layer, found.key, arguments)
            except TracingError as error:
                log.debug("could not compile a %s", type(layer).__name__, exc_info=True)
                untraceable = f"it cannot be traced whole ({' '.join(str(error).strip().splitlines()[:2])})"
        output = type(layer).forward(layer, *args, **kwargs)
        if untraceable:  # Only now is it known that the fault was not in the call.
            self._towers.untraceable[found.key] = untraceable
            self.decline(untraceable)
        return output

    def _check(self, layer: nn.Module, found: Survey, hidden: Tensor) -> None:
        if reason := found.obstacle or self._towers.untraceable.get(found.key) or (not TWINS.is_on and TWINS.reason):
            raise Unfit(reason)
        # The twins that are compiled have neither.
        for name, module in layer.named_modules():
            if name and ("forward" in vars(module) or not all(map(is_recorder, hooks_of(module)))):
                raise Unfit(f"its {name} has a hook or a forward of its own")
        # SDPA needs the lengths on the host, and would be compiled for each number of images.
        if reason := attention.reason_against(self._towers.options, hidden.device, attention.working_dtype(hidden)):
            raise Unfit(f"its attention is declined: {reason}")

    def _run_compiled(self, layer: nn.Module, key: int, arguments: Arguments) -> Any:
        run, hidden = self._towers.compiled.under(key), next(iter(arguments.values()))
        if hidden.dim() == 3 and MASK in arguments and arguments.get("cu_seqlens") is None:
            try:
                packed = self._packed(layer, key, arguments, hidden)
            except Unfit as unfit:
                self._towers.notices.give(f"{type(layer).__name__} is compiled, but not as one varlen call: {unfit}")
            else:
                output = run(for_compiling(layer, self._configs), packing.each_tensor(packed, _varying))
                return packing.unpacked(output, hidden)
        return run(for_compiling(layer, lambda config: config), packing.each_tensor(arguments, _varying))

    def _packed(self, layer: nn.Module, key: int, arguments: Arguments, hidden: Tensor) -> Arguments:
        mask, grid = arguments[MASK], hidden.shape[:2]
        if not self._latest or self._latest[0] is not mask or self._latest[1] != grid:
            sequences = packing.sequences_of(mask, hidden)
            self._latest = mask, grid, Sequences(_varying(sequences.cu_seqlens_q), _varying(sequences.cu_seqlens_k))
        packed = packing.packed(arguments, self._latest[2])
        state = (key, _settings(layer))
        if state not in self._towers.unpackable:
            self._towers.unpackable[state] = packing.obstacle_to_packing(layer, packed)
        if reason := self._towers.unpackable[state]:
            raise Unfit(reason)
        return packed


def _settings(layer: nn.Module) -> str:
    """Layers with equal weights' shapes may yet differ in a window, say, and are then probed apart."""
    tables = [vars(module) for module in layer.modules()]
    numbers = [
        x for table in tables for name, x in table.items() if type(x) in (bool, int, str) and name != "layer_idx"
    ]
    return repr((numbers, [getattr(table.get("config"), "_attn_implementation", None) for table in tables]))


def _varying(tensor: Tensor) -> Tensor:
    """The marks go on a new tensor, whose strides follow from its sizes. Only a float's channels are fixed."""
    tensor = tensor.contiguous().detach()
    for axis in range(tensor.dim() - (tensor.is_floating_point() and tensor.dim() in (2, 3))):
        maybe_mark_dynamic(tensor, axis)
    return tensor


def _run(layer: nn.Module, arguments: Arguments) -> Any:
    """What is compiled. The weights are inputs of its graph, so equal layers share that."""
    return layer.forward(**arguments)
