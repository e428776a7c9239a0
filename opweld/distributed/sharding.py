"""Runs an op on DTensors: on each rank's own part, split along the axes that the operands are split along already.

torch's `register_sharding` cannot do this. Its rules cannot renumber the ids of experts that are spread over ranks,
and its cache ignores arguments such as `out_dtype`, which come before an op's first integer.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from opweld.custom_ops.runtime.registration import OPS, Op, as_tuple
from opweld.distributed.axes import RULES, Axes, Call
from opweld.distributed.collective_internals import name_of
from opweld.distributed.own_rank import own_rank

# `dropout_noise` draws it for the whole batch, whatever its operands are.
_MAY_BE_PLAIN = ("noise",)


def register_rules() -> None:
    for op in OPS:
        if op.name in RULES:
            torch.library.register_torch_dispatch(op.overload, DTensor, partial(_run, op, RULES[op.name]))


class _Split:
    """The axis that each dimension of the mesh splits, or None."""

    def __init__(self, axes: Axes, operands: Mapping[str, DTensor], mesh: DeviceMesh) -> None:
        self._axes, self._operands, self._mesh = axes, operands, mesh
        self._halves: dict[int, Placement] = {}
        self.chosen: list[str | None] = []
        for mesh_dim in range(mesh.ndim):
            self.chosen.append(next(filter(partial(self._allows, mesh_dim), self._offers(mesh_dim)), None))

    def _deciders(self) -> list[tuple[DTensor, str]]:
        named = self._axes.operands.items()
        return [(self._operands[n], axes) for n, axes in named if n in self._operands and n not in self._axes.followers]

    def _offers(self, mesh_dim: int) -> list[str]:
        placed = [(operand.placements[mesh_dim], axes) for operand, axes in self._deciders()]
        offers = [axes[placement.dim].lower() for placement, axes in placed if type(placement) is Shard]
        return [axis for axis in offers if axis != "."]

    def _allows(self, mesh_dim: int, axis: str) -> bool:
        parts = self._mesh.size(mesh_dim) * math.prod(map(self._mesh.size, self._along(axis)))
        for operand, axes in self._deciders():
            if axis in self._axes.even and axis in axes and operand.shape[axes.index(axis)] % parts:
                return False
            if axis.upper() in axes:
                if not _is_split_in_halves(operand, mesh_dim, axes.index(axis.upper())):
                    return False
                self._halves[mesh_dim] = operand.placements[mesh_dim]
        return True

    def _along(self, axes: str) -> list[int]:
        return [mesh_dim for mesh_dim, axis in enumerate(self.chosen) if axis and axis in axes]

    def placements(self, axes: str, otherwise: Placement) -> list[Placement]:
        def place(mesh_dim: int, axis: str | None) -> Placement:
            if axis is None:
                return Replicate()
            if axis.upper() in axes:
                return self._halves[mesh_dim]
            return Shard(axes.index(axis)) if axis in axes else otherwise

        return [place(*choice) for choice in enumerate(self.chosen)]

    def position(self, axes: str, like: Tensor) -> Tensor | None:
        """Which of the parts along these axes is this rank's. None if there is only one."""
        position = None
        for mesh_dim in self._along(axes):
            rank = own_rank(like, name_of(self._mesh.get_group(mesh_dim)))
            position = rank if position is None else position * self._mesh.size(mesh_dim) + rank
        return position

    def counted_once(self, name: str, local: Tensor) -> Tensor:
        position = self.position(self._axes.once.get(name, ""), local)
        return local if position is None else local.where(position == 0, 0)

    def localized(self, name: str) -> Tensor:
        """This rank's part of an operand."""
        otherwise = Partial() if name in self._axes.private else Replicate()
        operand, placements = self._operands[name], self.placements(self._axes.operands.get(name, ""), otherwise)
        if list(operand.placements) != placements:
            operand = cast(DTensor, operand.detach()).redistribute(placements=placements)
        local, axis = self.counted_once(name, operand.to_local()), self._axes.ids.get(name, "")
        if (position := self.position(axis, local)) is None:
            return local
        size = next(tensor.shape[axes.index(axis)] for tensor, axes in self._deciders() if axis in axes)
        return local - position * (size // math.prod(map(self._mesh.size, self._along(axis))))

    def joined(self, name: str, part: Tensor, whole: Tensor) -> DTensor:
        """A result from this rank's part of it."""
        placements = self.placements(self._axes.results[name], Partial())
        if whole.dim() == 1 and whole.shape[0] == 0:  # An output that this call does not produce.
            placements = [Replicate()] * self._mesh.ndim
        return DTensor.from_local(part, self._mesh, placements, shape=whole.shape, stride=whole.stride())


def _is_split_in_halves(operand: DTensor, mesh_dim: int, dim: int) -> bool:
    """As transformers' "packed_colwise" leaves a weight. The placement's class is private."""
    splitting = [index for index, placement in enumerate(operand.placements) if getattr(placement, "dim", None) == dim]
    return splitting == [mesh_dim] and getattr(operand.placements[mesh_dim], "split_factor", None) == 2


def _run(op: Op, rule: Callable[[Call], Axes], _class: type, _op: Any, _types: Any, args: Any, kwargs: Any) -> Any:
    arguments = op.named(*args, **kwargs)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
    # The checks see the whole shapes, so that every rank gives the same error.
    wholes = as_tuple(op.fake(**arguments | {name: _outline(tensor) for name, tensor in tensors.items()}))
    axes = rule(Call(**arguments))
    with torch.no_grad():
        split = _Split(axes, {name: _on_mesh(op, name, tensor, mesh) for name, tensor in tensors.items()}, mesh)
        if mesh.get_coordinate() is None:  # A rank outside the mesh holds nothing.
            parts = [torch.empty(0, dtype=whole.dtype, device=mesh.device_type) for whole in wholes]
        else:
            computed = op(*(arguments | {name: split.localized(name) for name in tensors}).values())
            parts = list(map(split.counted_once, axes.results, as_tuple(computed)))
        results = tuple(map(split.joined, axes.results, parts, wholes))
    return results if len(results) > 1 else results[0]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_mesh(op: Op, name: str, tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    if not isinstance(tensor, DTensor):
        if name not in _MAY_BE_PLAIN:
            raise TypeError(f"opweld.{op.name}: {name} is a plain tensor, but must be a DTensor like the others")
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ValueError(f"opweld.{op.name}: {name} is on {tensor.device_mesh}, but must be on {mesh} like the others")
    return tensor
