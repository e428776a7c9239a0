"""Reads the RMS norm of a query or a key (QK-norm) that comes before its rotation."""

from dataclasses import dataclass

from torch.fx import Node

from opweld.fake_impls.rope import MAX_TOKEN_CHANNELS
from opweld.graph_passes.compat.torch_internals import is_sharded
from opweld.graph_passes.matching.calls import parse
from opweld.graph_passes.matching.emitter import Emitter
from opweld.graph_passes.matching.values import Size, axis, dtype, hint, rank, same_sizes, shape, tensor
from opweld.graph_passes.matching.views import Permuted, reshape_operand
from opweld.graph_passes.rewrites.norm import Norm, find_rms_norm
from opweld.graph_passes.rewrites.rope_forms import Rotation


@dataclass(frozen=True)
class Stream:
    """Some tokens with a norm of their own. `heads` is its result, with the axes of the rotation's operand."""

    norm: Norm
    heads: Permuted
    across_heads: bool

    @property
    def settings(self) -> tuple[float, float, bool]:
        return self.norm.eps, self.norm.weight_offset, self.across_heads

    @property
    def features(self) -> tuple[Size, ...]:
        return shape(self.heads.node)[-2 if self.across_heads else -1 :]

    def operands(self, rotation: Rotation, emit: Emitter) -> tuple[Node, Node | None]:
        """What is normalised, as [B, heads, S, D], and the weight."""
        x = self.norm.x
        if self.across_heads:
            x = emit("unflatten", x, -1, tuple(map(hint, self.features)))
        x = emit.pad_rank(emit.permute(x, self.heads.order), 4)
        return emit.permute(x, rotation.order), emit.vector(self.norm.weight)


@dataclass(frozen=True)
class NormedRotation:
    """A rotation of one stream of tokens, or of two that are joined."""

    rotation: Rotation
    streams: tuple[Stream, ...]

    @property
    def inputs(self) -> list[Node | None]:
        normed = [node for stream in self.streams for node in (stream.norm.x, stream.norm.weight)]
        return [*normed, *self.rotation.tables, *self.rotation.twins]


def find_norms(rotations: tuple[Rotation, ...]) -> list[NormedRotation] | None:
    """The norms before all of these rotations, if one call can apply them."""
    found = [NormedRotation(rotation, _streams(rotation)) for rotation in rotations]
    if not all(each.streams for each in found):
        return None
    settings = {stream.settings for each in found for stream in each.streams}
    lengths = [[stream.heads.shape[_axes(each.rotation)[1]] for stream in each.streams[:-1]] for each in found]
    dtypes = {dtype(stream.norm.x) for each in found for stream in each.streams}
    alike = len(settings) == len(dtypes) == 1 and same_sizes(lengths[0], lengths[-1])
    return found if alike else None


def _axes(rotation: Rotation) -> tuple[int, int]:
    """The operand's axes of heads and of tokens, from the end. It may have fewer."""
    return rotation.order[1] - 4, rotation.order[2] - 4


def _streams(rotation: Rotation) -> tuple[Stream, ...]:
    result = tensor(rotation.result)
    if result.requires_grad or is_sharded(result) or len(rotation.window) != hint(shape(rotation.base)[-1]):
        return ()
    head_axis, token_axis = _axes(rotation)
    whole = Permuted.of(rotation.base)
    parts, cat = [whole], parse(whole.node)
    if cat and cat.name == "cat" and isinstance(cat.input, list | tuple):
        ndim = rank(cat.node)
        joins_tokens = -token_axis <= ndim and axis(cat["dim"], ndim) == whole.order[token_axis]
        if not joins_tokens or len(cat.input) != 2 or any(rank(part) != ndim for part in cat.input):
            return ()
        parts = [Permuted.of(part, whole.order) for part in cat.input]
    streams = [stream for part in parts if (stream := _stream(part, head_axis))]
    fits = len(streams) == len(parts) and all(dtype(stream.norm.x) == result.dtype for stream in streams)
    return tuple(streams) if fits else ()


def _stream(heads: Permuted, head_axis: int) -> Stream | None:
    ndim = rank(heads.node)
    if heads.order[-1] != ndim - 1:
        return None
    if norm := find_rms_norm(heads.node):
        return Stream(norm, heads, across_heads=False)
    tokens = reshape_operand(heads.node)
    if not tokens or -head_axis > ndim or heads.order[head_axis] != ndim - 2:
        return None
    norm = find_rms_norm(tokens) if same_sizes(shape(tokens)[:-1], shape(heads.node)[:-2]) else None
    return Stream(norm, heads, across_heads=True) if norm and hint(shape(tokens)[-1]) <= MAX_TOKEN_CHANNELS else None
