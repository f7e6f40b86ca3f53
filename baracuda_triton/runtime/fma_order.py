"""Reordering a kernel's f32 multiply-adds, so that one can issue at every cycle.

Each of the two register banks gives one operand a cycle, so the third must come from the reuse cache. It does when
each multiply-add shares a factor with the one before. Every sum keeps its own order, and so its bits.
"""

import collections
import re

_FMA = r"fma\.rn\.f32\s+(%\w+), (%\w+), (%\w+), (%\w+);"
_LOAD = r"ld\.shared\.v4\.b32\s+\{([^}]*)\}[^;]*;"
_ADDRESS = r"(?:add|sub|xor|or|and|shl)\.[bs]32\s+(%\w+)[^;]*;"
_LABEL = r"\$L__tmp\d+:"  # the line tables name these
_BETWEEN = rf"(?:\s|//.*|\.loc\s.*|{_LABEL})*"
_LEAST = 256  # multiply-adds in a main loop's step
_LEAD = 4  # rows between a load and its first use


def in_snake_order(ptx: str) -> str:
    """By K, and then back and forth along the rows of a thread's accumulators. What does not match is left as it is."""
    return re.sub(rf"(?:(?:{_FMA}|{_LOAD}|{_ADDRESS}){_BETWEEN})+", lambda run: _reordered(run[0]), ptx)


def _reordered(run: str) -> str:
    depths: dict[str, int] = {}
    rows = collections.defaultdict(list)
    for fma in re.finditer(_FMA, run):
        result, a, _, addend = fma.groups()
        depths[result] = depths.get(addend, -1) + 1
        rows[depths[result], a].append(fma)
    loads = {register.strip(): load[0] for load in re.finditer(_LOAD, run) for register in load[1].split(",")}
    fmas = [fma for row in rows.values() for fma in row]
    if len(fmas) < _LEAST or not all(fma[2] in loads and fma[3] in loads for fma in fmas):
        return run
    early: list[list[str]] = [[] for _ in rows]
    late = []
    issued = set()
    for index, key in enumerate(sorted(rows, key=lambda key: key[0])):
        for load in (loads[factor] for fma in rows[key] for factor in (fma[2], fma[3])):
            if load not in issued:
                issued.add(load)
                early[max(0, index - _LEAD)].append(load)
        late.append([fma[0] for fma in rows[key][:: -1 if index % 2 else 1]])
    statements = [address[0] for address in re.finditer(_ADDRESS, run)]
    statements += [line for before, row in zip(early, late, strict=True) for line in before + row]
    reordered = "\n\t".join(statements + re.findall(_LABEL, run)) + "\n\t"
    return reordered if _values(reordered) == _values(run) else run


def _values(run: str) -> dict[str, int]:
    """A digest of what each register ends up holding, in terms of those before the run."""
    values: dict[str, int] = {}
    for statement in re.finditer(f"{_FMA}|{_LOAD}|{_ADDRESS}", run):
        registers = re.findall(r"%\w+", statement[0])
        written = 4 if statement[0].startswith("ld") else 1
        inputs = [values.get(register, register) for register in registers[written:]]
        values |= {name: hash((statement[0], name, *inputs)) for name in registers[:written]}
    return values
