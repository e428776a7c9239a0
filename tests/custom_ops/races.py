"""Two ways in which Triton 3.6 lets a Hopper product run on while the next step of a loop overwrites its operand."""

import re

_FROM_REGISTERS = re.compile(r"warp_group_dot .*\} : tensor<.*\n.*warp_group_dot_wait .*pendings = [1-9]")
_LEFT_RUNNING = re.compile(r"warp_group_dot_wait (.*) \{pendings = [1-9]")
_DEFINED = re.compile(r"\s*(%\w+) = ")
_VIEW = re.compile(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)")
_RING = re.compile(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x")


def races_in(ttgir):
    """A ring of tiles needs a slot that is not filled ahead. A tile that is also read into registers gets none."""
    races = ["an operand in registers"] if _FROM_REGISTERS.search(ttgir) else []
    # Sibling regions use the same names, so each line is read with the definitions that it sees.
    bases, last_slots, is_full = {}, {}, {}
    for line in ttgir.splitlines():
        if defined := _DEFINED.match(line):
            for table in (bases, last_slots, is_full):
                table.pop(defined[1], None)
        if ring := _RING.search(line):
            last_slots[ring[1]] = f"[%c{int(ring[2]) - 1}_i32]"
        elif view := _VIEW.search(line):
            base = bases[view[1]] = bases.get(view[2], view[2])
            if base in last_slots and f"memdesc_index {base}{last_slots[base]}" in line:
                is_full[base] = True
        elif running := _LEFT_RUNNING.search(line):
            rings = (bases.get(operand, operand) for operand in running[1].split(", "))
            races += [f"{name} has no spare slot" for name in rings if name in is_full]
    return races


def leaves_barriers_valid(ttgir):
    """The compiler may give a barrier's memory to something else, which the GPU then overwrites now and then."""
    return ttgir.count("ttng.inval_barrier") < ttgir.count("ttng.init_barrier")
