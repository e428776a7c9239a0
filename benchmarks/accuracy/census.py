"""Counts the attention, norm and MoE sites that an eager call runs. It shares nothing with the matchers."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.overrides import TorchFunctionMode

KINDS = ("attention", "norm", "moe")

_ATTENTION = re.compile("Attention|Attn")
_NORM = re.compile("(?<!Weight)Norm")  # weight normalisation is a way to store a parameter
_EXPERTS = re.compile("Experts$")
_ATTENDS = frozenset({"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"})


class _Census(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sites: Counter[str] = Counter()
        self._running: list[str] = []
        self._loop: list[Any] | None = None
        """The calls so far of a module that attends within each of its packed sequences, which are one site."""

    def enter_module(self, module: Module, _: Any) -> None:
        name = type(module).__name__
        self._running.append(name)
        if _ATTENTION.search(name):
            self._loop = [] if "cu_seqlens" in inspect.signature(module.forward).parameters else None
        self.sites["norm"] += bool(_NORM.search(name)) and not any(module.children())
        self.sites["moe"] += bool(_EXPERTS.search(name))

    def leave_module(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Modules named for attention nest, so the site is the softmax that they run.
        if getattr(func, "__name__", "") in _ATTENDS and any(map(_ATTENTION.search, self._running)):
            self.sites["attention"] += not self._loop
            if self._loop is not None:
                self._loop.append(func)
        if getattr(func, "__name__", "") == "topk" and any(name.endswith("Indexer") for name in self._running):
            self.sites["attention"] += 1
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting_sites(model: Module) -> Iterator[Counter[str]]:
    """Gives the sites that the model has run in this block, by kind."""
    with _Census() as census, contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(census.enter_module))
            hooks.enter_context(module.register_forward_hook(census.leave_module))
        yield census.sites
