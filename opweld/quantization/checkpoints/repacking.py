"""From the tensors that another library wrote to a packed weight for each slot, one matrix at a time."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from opweld.quantization.checkpoints.inputs import Inputs
from opweld.quantization.checkpoints.matrix import Codes, Packed, Reader, Stored
from opweld.quantization.checkpoints.outline import Outline, Target
from opweld.quantization.checkpoints.refusals import listed, naming
from opweld.quantization.weight_slots import Slot
from opweld.quantized_modules import PackedWeight
from opweld.quantized_weight import QuantizedWeight

# A module with one of these is quantised, as is one whose weight is not of ordinary floats.
_MARKS = ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")
# The same for the parameter that holds all experts: the endings of its tensors' names, and what the readers call them.
_STACKED_PARTS = {"": "weight", "_blocks": "blocks", "_scales": "scales", "_scale_inv": "weight_scale_inv"}
_STACKED = re.compile(r"(.+_proj)(?:_blocks|_scales|_scale_inv)")
# One expert's matrix, as libraries name it that take a stack apart. ModelOpt may put the number last.
_APART = re.compile(r"(.+\.experts)\.(?:(\d+)\.(gate|up|down)_proj|(gate|up|down)_proj\.(\d+))")
_STACKING = (("MergeModulelist",), ("MergeModulelist", "Concatenate"))


class Repacker:
    """Takes what is quantised out of `tensors`, and leaves the rest for transformers to load or to report."""

    def __init__(
        self, tensors: dict[str, Tensor], read: Reader, outline: Outline, device: torch.device, inputs: Inputs
    ) -> None:
        self.tensors, self.read, self.outline, self.device, self.inputs = tensors, read, outline, device, inputs
        self.parts: dict[str, list[str]] = defaultdict(list)
        for key in tensors:
            module, _, part = key.rpartition(".")
            self.parts[module].append(part)

    def run(self) -> dict[str, Packed]:
        packed, slots, dense = {}, self.outline.slots, []
        experts: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        stacked = dict.fromkeys(found[1] for key in self.tensors if (found := _STACKED.fullmatch(key)))
        targets = {name: target for name in stacked if (target := self.outline.target(name))}
        transposed = {name: self._is_transposed(name, target) for name, target in targets.items()}
        for name, target in targets.items():
            packed[target.key] = self._stacked_experts(name, target, transposed[name])
        for name in [name for name in self.parts if self._is_quantized(name)]:
            target = self.outline.target(f"{name}.weight")
            if place := self._place_among_experts(name, target):
                key, expert, half = place
                if (other := experts[key].setdefault((expert, half), name)) != name:
                    raise ValueError(f"{name} is unexpected beside {other}")
            elif not target:
                continue
            elif target.operations:
                raise ValueError(f"{name} is quantised, but transformers rearranges it into {target.key}")
            elif self.outline.tensors[target.key].dim() != 2:
                raise ValueError(f"{name} is quantised, but is not a matrix")
            elif slot := slots.get(target.key):
                packed[target.key] = self._matrix(name, target.key, *slot.dense.shape)
            else:
                weight, order, _ = self._matrix(name, target.key, *self.outline.tensors[target.key].shape)
                self.tensors[f"{name}.weight"] = PackedWeight(weight, order=order).dequantize().cpu()
                dense.append(name)
        packed |= {key: self._separate_experts(slots[key], names) for key, names in experts.items()}
        self.inputs.warn()
        if dense:
            warnings.warn(
                f"opweld: {listed(dense)} held dequantised, since only plain linear layers and experts can be packed",
                stacklevel=1,
            )
        return packed

    def _is_quantized(self, name: str) -> bool:
        weight = self.tensors.get(f"{name}.weight")
        return any(part in _MARKS for part in self.parts[name]) or (weight is not None and weight.itemsize == 1)

    def _place_among_experts(self, name: str, target: Target | None) -> tuple[str, int, int] | None:
        """The slot, the expert and the half of it that a matrix belongs in."""
        if target and target.operations in _STACKING and (number := re.search(r"\.(\d+)\.\w+$", name)):
            places = [(target.key, int(number[1]), target.part)]
        elif not target and (found := _APART.fullmatch(name)):
            # transformers has no rule for these, since the dense checkpoint is stacked, as Gemma 4's is.
            expert, half = int(found[2] or found[5]), found[3] or found[4]
            parameter = "down_proj" if half == "down" else "gate_up_proj"
            modules = (found[1], found[1].replace(".moe.experts", ".experts"))  # some files have vLLM's names
            stacks = [self.outline.target(f"{module}.{parameter}") for module in modules]
            places = [(stack.key, expert, int(half == "up")) for stack in stacks if stack]
        else:
            return None
        slots = self.outline.slots
        return next((p for p in places if (slot := slots.get(p[0])) and slot.is_experts and not slot.transposed), None)

    def _is_transposed(self, name: str, target: Target) -> bool:
        """Whether a stack is [experts, inputs, outputs], which transformers turns as it loads Qwen3-VL's."""
        if target.operations != ("Transpose",):
            return False
        # A square one does not tell, but its sibling, which then is not square, does.
        module = name.rpartition(".")[0]
        for key in (f"{module}.gate_up_proj", f"{module}.down_proj"):
            if key in self.tensors and (place := self.outline.target(key)):
                shape, needed = self.tensors[key].shape, self.outline.tensors[place.key].shape
                if shape != needed and shape == (needed[0], needed[2], needed[1]):
                    return True
        return False

    def _matrix(self, name: str, key: str, outputs: int, inputs: int) -> Packed:
        codes = self._read(name, key, outputs, inputs)
        with naming(name):
            return Packed(self.inputs.pack(codes, name), codes.order)

    def _read(self, name: str, key: str, outputs: int, inputs: int) -> Codes:
        module_name = key.rpartition(".")[0]
        module = self.outline.model.get_submodule(module_name)
        module_class = "Embedding" if isinstance(module, torch.nn.Embedding) else "Linear"
        parts = {part: self.tensors.pop(f"{name}.{part}") for part in self.parts[name]}
        codes = self.read(Stored(name, parts, outputs, inputs, self.device, module_name, module_class))
        if "weight" in parts:
            raise ValueError(f"{name}.weight is unexpected beside the layer's quantised weight")
        if "bias" in parts and getattr(module, "bias", None) is None and not parts["bias"].any():
            del parts["bias"]  # AutoGPTQ saves one for every layer
        self.tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return codes

    def _separate_experts(self, slot: Slot, names: dict[tuple[int, int], str]) -> Packed:
        count, outputs, inputs = slot.dense.shape
        halves = ("gate", "up") if slot.parameter == "gate_up_proj" else ("matrix",)
        matrices = []
        for expert in range(count):
            parts = {}
            for half, what in enumerate(halves):
                if (name := names.pop((expert, half), None)) is None:
                    raise ValueError(f"the {what} of expert {expert} of {slot.name} is missing, or is not quantised")
                parts[name] = self._read(name, slot.name, outputs // len(halves), inputs)
            with naming(f"expert {expert} of {slot.name}"):
                codes = Codes.join(list(parts.values()))
                matrices.append(Packed(self.inputs.pack(codes, *parts), codes.order))
        if names:
            raise ValueError(f"{min(names.values())} is unexpected: the model has {count} experts")
        return _stack(slot, matrices)

    def _stacked_experts(self, name: str, target: Target, transposed: bool) -> Packed:
        slot = self.outline.slots.get(target.key)
        stacks = {
            part: self.tensors.pop(name + end) for end, part in _STACKED_PARTS.items() if name + end in self.tensors
        }
        # Blocks always run along the inputs. A plain weight lies as the dense one does.
        if not slot or target.operations not in ((), ("Transpose",)) or ("weight" in stacks and slot.transposed):
            raise ValueError(f"{name} is quantised, but these experts cannot be packed from it")
        count, outputs, inputs = slot.dense.shape
        for part, stack in stacks.items():
            if stack.shape[:1] != (count,):
                raise ValueError(f"{name}.{part} is of shape {list(stack.shape)}, but the model has {count} experts")
        matrices = []
        for expert in range(count):
            parts = {
                part: stack[expert].T if transposed and stack.dim() == 3 else stack[expert]
                for part, stack in stacks.items()
            }
            codes = self.read(Stored(name, parts, outputs, inputs, self.device))
            if parts:
                raise ValueError(f"{name}.{min(parts)} is unexpected")
            with naming(f"expert {expert} of {name}"):
                matrices.append(Packed(self.inputs.pack(codes.select(slot.rows(self.device)), name, expert=expert)))
        return _stack(slot, matrices)


def _stack(slot: Slot, matrices: Sequence[Packed]) -> Packed:
    with naming(slot.name):
        weight = QuantizedWeight.stack([matrix.weight for matrix in matrices])
    if all(matrix.order is None for matrix in matrices):
        return Packed(weight)
    identity = torch.arange(weight.inputs, device=weight.data.device)
    return Packed(weight, torch.stack([identity if matrix.order is None else matrix.order for matrix in matrices]))
