"""One name and one signature for all spellings of a torch call.

`a * b`, `a *= b`, `a.mul(b)`, `a.mul_(b)`, `torch.multiply(a, other=b)` and `aten.mul.Tensor(a, b)` all parse to
`mul(input=a, other=b)`. A call with an argument that its signature below lacks, such as `alpha=2` or `out=`, does not
parse, so a matcher cannot overlook it.
"""

import ast
import functools
import operator
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opweld.graph_passes.compat.torch_internals import OpOverload, OpOverloadPacket, registered_op

# "name and other spellings": "parameters". A starred parameter takes all remaining arguments; `*_` stands for those
# whose whole effect shows in the result's shape and dtype.
_CALLS = {
    "add": "input other",
    "sub subtract": "input other",
    "mul multiply": "input other",
    "div truediv divide true_divide": "input other",
    "addcmul": "input tensor1 tensor2 value=1",
    "floordiv floor_divide": "input other",
    "pow": "input exponent",
    "neg negative": "input",
    "abs absolute": "input",
    "square": "input",
    "sqrt": "input",
    "rsqrt": "input",
    "reciprocal": "input",
    "exp": "input",
    "tanh": "input",
    "erf": "input",
    "sigmoid expit": "input",
    "relu": "input inplace=False",
    "silu": "input inplace=False",
    "gelu": "input approximate='none'",
    "softplus": "input beta=1 threshold=20",
    "clamp clip": "input min=None max=None",
    "clamp_max": "input max",
    "clamp_min": "input min",
    "eq": "input other",
    "ne not_equal": "input other",
    "ge greater_equal": "input other",
    "gt greater": "input other",
    "le less_equal": "input other",
    "lt less": "input other",
    "and bitwise_and": "input other",
    "or bitwise_or": "input other",
    "logical_and": "input other",
    "logical_or": "input other",
    "invert bitwise_not": "input",
    "logical_not": "input",
    "where": "condition input other",
    "masked_fill": "input mask value",
    "dropout": "input p=0.5 training=True inplace=False",
    "sum": "input dim=None keepdim=False dtype=None",
    "mean": "input dim=None keepdim=False dtype=None",
    "var": "input dim=None unbiased=True keepdim=False correction=None",
    "max": "input dim=None keepdim=False",
    "amax": "input dim=None keepdim=False",
    "cumsum": "input dim dtype=None",
    "diff": "input n=1 dim=-1 prepend=None append=None",
    "tril": "input diagonal=0",
    "triu": "input diagonal=0",
    "histc": "input bins=100 min=0 max=0",
    "sort": "input dim=-1 descending=False stable=False",
    "argsort": "input dim=-1 descending=False stable=False",
    "searchsorted": "sorted_sequence input *_",
    "topk": "input k dim=-1 largest=True sorted=True",
    "softmax _softmax": "input dim=None *_",
    "log_softmax _log_softmax": "input dim=None *_",
    "logsumexp": "input dim keepdim=False",
    "argmax": "input dim=None keepdim=False",
    "layer_norm": "input normalized_shape weight=None bias=None eps=1e-5 cudnn_enable=True",
    "rms_norm": "input normalized_shape weight=None eps=None",
    "matmul bmm mm": "input other",
    "baddbmm": "input batch1 batch2 beta=1 alpha=1",
    "einsum": "equation *operands",
    "conv1d": "input weight bias=None stride=1 padding=0 dilation=1 groups=1",
    "linear": "input weight bias=None",
    "quantized_linear": "input weight layout outputs bias=None",
    "quantized_moe": (
        "input w13 w2 w13_layout w2_layout width topk_weights topk_ids b13=None b2=None activation='silu' alpha=1.0"
        " limit=None up_offset=0.0 interleaved=False"
    ),
    "cross_entropy": (
        "input target weight=None size_average=None ignore_index=-100 reduce=None reduction='mean' label_smoothing=0.0"
    ),
    "nll_loss": "input target weight=None size_average=None ignore_index=-100 reduce=None reduction='mean'",
    "embedding": "input weight padding_idx=None max_norm=None norm_type=2.0 scale_grad_by_freq=False sparse=False",
    "addmm": "input mat1 other",
    "grouped_mm _grouped_mm grouped_mm_fallback": "input other offs=None bias=None out_dtype=None",
    "scaled_dot_product_attention": (
        "query key value attn_mask=None dropout_p=0.0 is_causal=False scale=None enable_gqa=False"
    ),
    "cast to _to_copy type type_as float half bfloat16 double int long bool": "input *_",
    "contiguous": "input *_",
    "clone": "input *_",
    "copy": "input value non_blocking=False",
    "detach": "input",
    "reshape view _unsafe_view reshape_as view_as flatten unflatten squeeze unsqueeze": "input *_",
    "expand expand_as broadcast_to": "input *_",
    "transpose swapaxes swapdims": "input dim0 dim1",
    "permute": "input *dims",
    "mT t": "input",
    "getitem": "input index",
    "select": "input dim index",
    "narrow": "input dim start length",
    "split chunk split_with_sizes": "input sizes dim=0",
    "tensor_split": "input sizes dim=0",
    "unbind": "input dim=0",
    "cat concat concatenate": "input dim=0",
    "stack": "input dim=0",
    "pad": "input pad mode='constant' value=None",
    "repeat": "input *_",
    "repeat_interleave": "input repeats dim=None output_size=None",
    "gather": "input dim index",
    "index_select": "input dim index",
    "scatter": "input dim index value",
    "index_copy": "input dim index source",
    "index_put": "input indices values",
    "view_as_complex": "input",
    "view_as_real": "input",
    "size": "input dim=None",
    "arange": "*bounds",
    "tensor scalar_tensor": "data *_",
    "full": "size fill_value *_",
    "full_like": "like fill_value *_",
    "new_full": "like size fill_value *_",
    "ones": "*_",
    "ones_like new_ones": "like *_",
    "zeros": "*_",
    "zeros_like new_zeros": "like *_",
    "empty_like new_empty": "like *_",
}
_KEYWORD_SYNONYMS = {
    "self": "input",
    "tensors": "input",
    "axis": "dim",
    "keepdims": "keepdim",
    "mat2": "other",
    "train": "training",
    "src": "value",
    "chunks": "sizes",
    "split_size": "sizes",
    "split_size_or_sections": "sizes",
}
_NEUTRAL_KEYWORDS = {"alpha": 1, "rounding_mode": None, "out": None}
_FIELDS = {"values": 0, "indices": 1}
_NAMESPACES = (torch, torch.Tensor, torch.nn.functional, torch.special, operator)
_OP_LIBRARIES = ("aten", "transformers")

AUGMENTED_OPERATORS = frozenset(
    "i" + name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
)


@dataclass(frozen=True)
class Call:
    """A call in the graph, under one name for all its spellings. `call["dim"]` is an argument, with its default."""

    node: Node
    name: str
    arguments: dict[str, Any]

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments[parameter]

    @property
    def input(self) -> Any:
        return self.arguments["input"]


@dataclass(frozen=True)
class _Signature:
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    rest: str | None

    @classmethod
    def read(cls, name: str, text: str) -> "_Signature":
        fixed, _, rest = text.partition("*")
        pairs = [parameter.partition("=") for parameter in fixed.split()]
        defaults = {parameter: ast.literal_eval(default) for parameter, _, default in pairs if default}
        return cls(name, tuple(pair[0] for pair in pairs), defaults, rest or None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        bound = self.defaults | dict(zip(self.parameters, args, strict=False))
        extra = args[len(self.parameters) :]
        if self.rest:
            # `permute(0, 2, 1)` and `permute((0, 2, 1))`
            bound[self.rest] = tuple(extra[0]) if len(extra) == 1 and isinstance(extra[0], list | tuple) else extra
        elif extra:
            return None
        for keyword, argument in kwargs.items():
            parameter = keyword if keyword in self.parameters else _KEYWORD_SYNONYMS.get(keyword, keyword)
            if parameter in self.parameters or (self.rest and keyword != "out"):
                bound[parameter] = argument
            elif (keyword, argument) not in _NEUTRAL_KEYWORDS.items():
                return None
        return bound if all(map(bound.__contains__, self.parameters)) else None


_SIGNATURES: dict[str, _Signature] = {}


def register_call(spellings: str, parameters: str) -> None:
    """Teach `find` one more of torch's calls, which must depend on nothing but its arguments.

    spellings: its name, then any synonyms, such as "abs absolute". Functions, methods and in-place forms are all found.
    parameters: in order, with their defaults, such as "input inplace=False". A call with any other is not found.
    """
    signature = _Signature.read(spellings.split()[0], parameters)
    for spelling in spellings.split():
        if _SIGNATURES.setdefault(spelling, signature) != signature:
            raise ValueError(f"opweld.extend.register_call: {spelling} is known already, as {_SIGNATURES[spelling]}")


for _spellings, _parameters in _CALLS.items():
    register_call(_spellings, _parameters)


def is_known(name: str) -> bool:
    """Whether `name_of` or `opweld_op` can give this name."""
    return _SIGNATURES[name].name == name if name in _SIGNATURES else hasattr(torch.ops.opweld, name)


def spelling_of(node: Node) -> str:
    """The called method, function, operator or attribute as it is written, or "" if the node calls nothing."""
    return _callee(node).spelling


def name_of(node: Node) -> str:
    """The name that `parse` would give, without the cost of binding arguments."""
    signature = _SIGNATURES.get(_callee(node).listed_as)
    return signature.name if signature else ""


def opweld_op(node: Node) -> str:
    """The name of the opweld op that the node calls, or ""."""
    return _callee(node).opweld_op


def parse(argument: object) -> Call | None:
    """The call that computes `argument`, or None if it is not one of those listed above."""
    if not isinstance(argument, Node) or not (signature := _SIGNATURES.get(_callee(argument).listed_as)):
        return None
    args = argument.args
    if argument.target is getattr:
        args = (args[0], _FIELDS[str(args[1])]) if signature.name == "getitem" else args[:1]
    elif signature.name == "where" and argument.target in ("where", torch.Tensor.where):
        if len(args) < 2:
            return None
        args = (args[1], args[0], *args[2:])
    arguments = signature.bind(args, argument.kwargs)
    return None if arguments is None else Call(argument, signature.name, arguments)


class _Callee(NamedTuple):
    spelling: str = ""
    listed_as: str = ""
    """Where its signature would be, or "" if it is not torch's."""
    opweld_op: str = ""


_NO_CALLEE = _Callee()


def _callee(node: Node) -> _Callee:
    if node.op not in ("call_function", "call_method"):
        return _NO_CALLEE
    if (target := node.target) is getattr:
        attribute = str(node.args[1])
        return _Callee(attribute, "getitem" if attribute in _FIELDS else attribute)
    return _remembered_callee(target) if isinstance(target, _LASTING) else _read_callee(target)


def _read_callee(target: object) -> _Callee:
    """Of a function, or of the method of that name."""
    if isinstance(target, str):
        return _Callee(target, _out_of_place(target))
    namespace, spelling = registered_op(target) or ("", getattr(target, "__name__", ""))
    listed_as = _out_of_place(spelling) if _is_torch(target, spelling) else ""
    return _Callee(spelling, listed_as, spelling if namespace == "opweld" else "")


# Matchers ask about each node many times. Any other target may be a closure, which would keep its tensors alive.
_LASTING = (str, types.BuiltinFunctionType, OpOverload, OpOverloadPacket)
_remembered_callee = functools.lru_cache(1024)(_read_callee)


def _out_of_place(spelling: str) -> str:
    name = spelling.strip("_") if spelling.startswith("__") else spelling.removesuffix("_")
    return name[1:] if name in AUGMENTED_OPERATORS else name


def _is_torch(target: object, spelling: str) -> bool:
    """A user's own function may well be called `softmax` too."""
    if op := registered_op(target):
        return op[0] in _OP_LIBRARIES or (op[0] == "opweld" and spelling.startswith("quantized_"))
    return any(
        getattr(namespace, name, None) is target
        for namespace in _NAMESPACES
        for name in (spelling, spelling.removeprefix("special_"))
    )
