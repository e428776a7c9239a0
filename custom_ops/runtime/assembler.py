"""A way round a fault of the assembler that Triton 3.6 ships, ptxas 12.8.

A warpgroup product finds an operand through a 64-bit descriptor: an address in shared memory, plus a constant whose
high word gives the layout. Where two operands of different layouts take turns at one address, the assembler can write
one's high word over the address that the other still needs. The product then reads elsewhere, and gives wrong numbers
or a fault. Triton chooses the addresses, so no choice of tiles rules this out. Instead such a kernel's descriptors are
spelt as two words, which leaves the assembler nothing to share.
"""

import re
from collections import defaultdict

_PRODUCT = re.compile(r"wgmma\.mma_async[^;]*;")
_WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+),")
_PLUS_CONSTANT = re.compile(r"(?:or\.b64|add\.s64)\s+(?P<result>%rd\d+), (?P<address>%rd\d+), (?P<constant>-?\d+);")
_WORD = 2**32


def with_separate_descriptors(ptx: str) -> str:
    """The same text, unless descriptors of several layouts share an address."""
    operands = set(re.findall(r"%rd\d+", "".join(_PRODUCT.findall(ptx))))
    if not operands:
        return ptx
    widened, layouts = set(_WIDENED.findall(ptx)), defaultdict(set)
    for result, address, constant in _PLUS_CONSTANT.findall(ptx):
        if result in operands and address in widened:
            layouts[address].add(int(constant) // _WORD)

    def respell(step: re.Match[str]) -> str:
        result, address, constant = step.groups()
        if result not in operands or len(layouts[address]) < 2:
            return step[0]
        # An address has 14 bits, which are clear in the constant or only counted up. So nothing is carried.
        high, low = divmod(int(constant) % _WORD**2, _WORD)
        words = f"cvt.u32.u64 low, {address}; add.u32 low, low, {low}; mov.b64 {result}, {{low, {high}}};"
        return f"{{ .reg .b32 low; {words} }}"

    return _PLUS_CONSTANT.sub(respell, ptx)
