"""Reads what a compiled program exchanges between devices."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"


class Collective(NamedTuple):
    """One operand of a collective, as one device receives it."""

    kind: str
    shape: tuple[int, ...]
    itemsize: int
    times: int
    """How often it runs, counting every iteration of the loops around it."""

    @property
    def size(self) -> int:
        """Elements in one run."""
        return math.prod(self.shape)


def collectives(hlo: str) -> list[Collective]:
    """The collectives in the text of a compiled program."""
    blocks = re.findall(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in blocks}

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if found := re.search(rf" = (.*?) ({_KINDS})(?:-done)?\(", line):
                for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", found[1]):
                    shape = tuple(map(int, re.findall(r"\d+", sizes)))
                    yield Collective(found[2], shape, int(bits or 8) // 8, times)
            callees = (callee for callee in re.findall(r"%([\w.-]+)", line) if callee in bodies)
            inner = [each for callee in callees for each in walk(callee, times)]
            if inner and " while(" in line:
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
                if trips is None:
                    raise ValueError(f"A loop of unknown length holds collectives: {line}")
                inner = [each._replace(times=each.times * int(trips[1])) for each in inner]
            yield from inner

    return list(walk(next(name for entry, name, _ in blocks if entry), 1))


def bytes_exchanged(found: list[Collective]) -> int:
    """The bytes that one device receives as results of collectives."""
    return sum(each.size * each.itemsize * each.times for each in found)
