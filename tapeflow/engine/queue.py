"""The realizations that wait only for resources, and the order in which they get them."""

import heapq
from collections.abc import Callable, Iterator

from tapeflow.engine.resources import Machine, Need, Share
from tapeflow.workflow.graph import Node

_GPUS = Need._fields.index("gpus")


class ReadyQueue:
    def __init__(self, machine: Machine, order: dict[Node, int]) -> None:
        self._machine = machine
        self._order = order
        self._by_need: dict[Need, list[tuple[int, Node]]] = {}
        self.waits_for_others = False  # whether the last look found GPUs held by other engines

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
