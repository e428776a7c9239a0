"""What must be said of a computation that models spell as a loop, for `stand_ins` to find it and call an op instead."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Call = dict[str, Any]
"""The operands and settings by the loop's own names, and `cu_seqlens` and `seq_idx`. Those two are None unless the
model would keep packed sequences apart."""

Draw = Callable[..., Tensor]
"""Takes sizes, and gives float32 numbers from 0 to 1, on the CPU and the same each time."""


class Loop(ABC):
    kind: str
    """As in `explain` and `opweld.disable`."""
    name: str
    """For messages, such as "the gated delta rule"."""
    operands: tuple[str, ...]
    """The tensors that a function must take to be tried."""
    settings: Mapping[str, Any]
    """What else it may take, each with the value that is meant where it does not."""
    spellings: Mapping[str, str]
    """Other names of those parameters, each with the one that is used here."""
    state: str
    """The parameter in which a cache may pass itself, to run the loop on states of its own."""

    @abstractmethod
    def probes(self, draw: Draw) -> Iterator[Call]:
        """Small calls that between them use every setting. One in 16 bits shows which dtypes come back."""

    @abstractmethod
    def misfit(self, call: Call) -> str | None:
        """Why the op cannot take this call. Dynamo traces it."""

    @abstractmethod
    def run(self, call: Call) -> Any:
        """Calls the op, and returns and writes what the model's function would. Dynamo traces it."""

    @abstractmethod
    def run_by_cache(self, call: Call) -> Any:
        """Hands the call to `call[self.state]`, which is no tensor."""
