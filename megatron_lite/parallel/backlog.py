"""Work of a backward pass that no other stage waits for, and that can therefore be put off."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


class Backlog:
    def __init__(self) -> None:
        # One list for each micro-batch, the oldest first.
        self._put_off: deque[list[Callable[[], None]]] = deque()
        self._collecting = False

    def do(self, work: Callable[..., None], *arguments: Any) -> None:
        """At once, unless within `putting_off`."""
        if self._collecting:
            self._put_off[-1].append(partial(work, *arguments))
        else:
            work(*arguments)

    @contextmanager
    def putting_off(self) -> Iterator[None]:
        self._put_off.append([])
        self._collecting = True
        try:
            yield
        finally:
            self._collecting = False

    @torch.no_grad()
    def do_oldest(self) -> None:
        for work in self._put_off.popleft():
            work()
