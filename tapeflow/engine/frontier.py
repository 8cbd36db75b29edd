"""Which realizations of a run are due, given how far their parents have come."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from tapeflow.workflow.graph import Node


class Frontier:
    def __init__(self, nodes: list[Node]) -> None:
        self.undecided = set(nodes)
        self.children: dict[Node, list[Node]] = {node: [] for node in nodes}
        # A node leaves this once it has been handed out as due.
        self._unmet = {node: self.undecided.intersection(node.parents) for node in nodes}
        for node, parents in self._unmet.items():
            for parent in parents:
                self.children[parent].append(node)
        self._due = deque(node for node, parents in self._unmet.items() if not parents)

    def has_due(self) -> bool:
        return bool(self._due)

    def take_due(self) -> Iterator[Node]:
        """Each node once, when nothing above it is left to wait for."""
        while self._due:
            node = self._due.popleft()
            del self._unmet[node]
            if node in self.undecided:
                yield node

    def is_in_hand(self, node: Node) -> bool:
        """Whether it has been handed out, and is yet to be decided."""
        return node in self.undecided and node not in self._unmet

    def release(self, parent: Node, children: Iterable[Node]) -> None:
        """Let these children stop waiting for the parent."""
        for child in children:
            if parent in (unmet := self._unmet.get(child, ())):
                self._unmet[child].remove(parent)
                if not unmet:
                    self._due.append(child)

    def succeed(self, node: Node) -> None:
        self.undecided.discard(node)
        self.release(node, self.children[node])

    def fail(self, node: Node, is_fork: Callable[[Node, Node], bool]) -> list[Node]:
        """Gives the nodes that this blocks. A fork that was released is spared, since it needs only its path."""
        self.undecided.discard(node)
        blocked, parents = [], [node]
        while parents:
            parent = parents.pop()
            for child in self.children[parent]:
                spared = is_fork(child, parent) and parent not in self._unmet.get(child, ())
                if child in self.undecided and not spared:
                    self.undecided.remove(child)
                    blocked.append(child)
                    parents.append(child)
        return blocked
