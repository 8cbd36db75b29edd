"""Which realizations may start: those whose parents allow it, and of those the ones that there is room for."""

import heapq
from collections.abc import Callable, Iterator

from tapeflow.engine.resources import Machine, Need, Share
from tapeflow.workflow.graph import Node

_GPUS = Need._fields.index("gpus")


class Frontier:
    """The edges between the realizations that have yet to be decided."""

    def __init__(self, nodes: list[Node]) -> None:
        self.children: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._unmet = {node: {parent for parent in node.parents if parent in self.children} for node in nodes}
        for node, parents in self._unmet.items():
            for parent in parents:
                self.children[parent].append(node)

    def is_due(self, node: Node) -> bool:
        return not self._unmet[node]

    def waits_for(self, child: Node, parent: Node) -> bool:
        return parent in self._unmet[child]

    def release(self, parent: Node, child: Node) -> bool:
        """Let the child stop waiting for this parent. True if that makes it due."""
        unmet = self._unmet[child]
        if parent not in unmet:
            return False
        unmet.remove(parent)
        return not unmet


class ReadyQueue:
    """Realizations that wait only for resources."""

    def __init__(self, machine: Machine, order: dict[Node, int]) -> None:
        self._machine = machine
        self._order = order
        self._by_need: dict[Need, list[tuple[int, Node]]] = {}
        self.waits_for_others = False  # whether the last look found GPUs held by other engines

    def __bool__(self) -> bool:
        return any(self._by_need.values())

    def add(self, node: Node, need: Need) -> None:
        heapq.heappush(self._by_need.setdefault(need, []), (self._order[node], node))

    def admit(self, halted: Callable[[], bool]) -> Iterator[tuple[Node, Share]]:
        """Hand out shares, to the largest need first. What it lacks is kept from smaller ones, lest they starve it."""
        reserved: set[int] = set()
        self.waits_for_others = False
        for need in sorted(self._by_need, reverse=True):
            waiting = self._by_need[need]
            while waiting and not halted() and not any(need[index] for index in reserved):
                if lacking := self._machine.lacks(need):
                    reserved |= lacking
                elif share := self._machine.take(need):
                    yield heapq.heappop(waiting)[1], share
                else:
                    reserved.add(_GPUS)
                    self.waits_for_others = True
