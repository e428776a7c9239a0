import pytest
import torch

from opweld.graph_passes.cudagraphs.lifting import compile_with_lifted_integers
from tests.graph_passes.harness import cases

pytestmark = pytest.mark.newest

PROGRAMS = {
    "added to positions": (lambda x, n: (x + n,), True),
    "compared": (lambda x, n: (n - 2 > x,), True),
    "clamped": (lambda x, n: (x + max(n - 7, 0), x * min(9, n)), True),
    "returned": (lambda x, n: (n + 1, x - n, max(3 * n, 20)), True),
    "only returned": (lambda x, n: (x + 1, n + 1), True),
    "a size": (lambda x, n: (x[:n] + n,), False),
    "an index": (lambda x, n: (x.roll(n),), False),
    "with floats": (lambda x, n: (x.half() + n,), False),
    "with narrow integers": (lambda x, n: (x.to(torch.int8) * n,), False),
    "divided": (lambda x, n: (x + n // 2,), False),
}


@pytest.mark.parametrize(("program", "lifted"), **cases(PROGRAMS))
def test_integers(program, lifted, device):
    seen = []

    def compiler(module, inputs):
        seen.append(all(isinstance(example, torch.Tensor) for example in inputs))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(program, backend=lambda *given: compile_with_lifted_integers(*given, compiler))
    x = torch.arange(16, device=device)
    for n in (4, 5, 8, 11):
        torch.testing.assert_close(compiled(x, n), program(x, n), rtol=0, atol=0)
    assert len(seen) <= 2  # Dynamo takes the first value for a constant
    assert seen[-1] == lifted
