"""The collectives of one group of ranks. Tensors are cut and joined along their first dimension."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.parallel.shared_memory import SharedMemory

# Calling it waits for a collective that has been started, and gives the result. On a GPU only the stream waits.
Pending = Callable[[], Tensor]

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# Up to here, every rank adding all the terms itself beats gloo's all-reduce.
_FEW_NUMBERS = 2**16

_keys = itertools.count()
_groups: weakref.WeakValueDictionary[str, "Group"] = weakref.WeakValueDictionary()


def find_group(key: str) -> "Group":
    """An operator in a compiled graph takes only tensors and constants, so it is given a group's key."""
    return _groups[key]


def _pending(work: dist.Work | None, result: Tensor) -> Pending:
    return _after(work.wait, result) if work is not None else lambda: result


def _after(wait: Callable[[], object], result: Tensor) -> Pending:
    def finish() -> Tensor:
        wait()
        return result

    return finish


def between_cpus(tensor: Tensor) -> bool:
    """Otherwise it travels over NCCL."""
    return tensor.is_cpu


class Group:
    """With no handle it is a group of one rank, whose collectives do nothing."""

    def __init__(self, handle: dist.ProcessGroup | None, memory: SharedMemory | None = None) -> None:
        """`memory` stands in for gloo between CPU ranks that share a machine."""
        self.handle, self.memory = handle, memory
        self._unfinished_sends: deque[dist.Work] = deque()
        self.rank, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        # The size is in the key because compiled graphs, which are cached on disk, depend on it.
        self.key = f"{next(_keys)} of {self.size} ranks"
        _groups[self.key] = self

    def own(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.size)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.memory and tensor.numel() <= _FEW_NUMBERS:
            tensor.copy_(self.start_gather(tensor[None])().sum(0))
        elif self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)
        return tensor

    def start_gather(self, part: Tensor) -> Pending:
        if self.size == 1:
            return _pending(None, part)
        whole = part.new_empty(self.size * part.shape[0], *part.shape[1:])
        if self.memory:
            self.own(whole).copy_(part)
            return self.start_gather_in_place(whole)
        return _pending(_all_gather(whole, part.contiguous(), self.handle, async_op=True), whole)

    def start_scatter_sum(self, whole: Tensor) -> Pending:
        """Each rank gets its own part of the sum."""
        if self.size == 1:
            return _pending(None, whole)
        if self.memory:
            part = torch.empty_like(self.own(whole))
            return _after(self.memory.start_scatter_sum(whole, part), part)
        if between_cpus(whole):
            # gloo's own reduce-scatter takes three times as long as its all-reduce.
            terms = torch.empty_like(whole)
            arrived = _pending(dist.all_to_all_single(terms, whole, group=self.handle, async_op=True), terms)
            return lambda: arrived().unflatten(0, (self.size, -1)).sum(0)
        part = torch.empty_like(self.own(whole))
        return _pending(_reduce_scatter(part, whole, group=self.handle, async_op=True), part)

    def start_gather_in_place(self, whole: Tensor) -> Pending:
        """Fill in the other ranks' parts."""
        if self.size == 1:
            return _pending(None, whole)
        if self.memory:
            return _after(self.memory.start_gather(whole), whole)
        return _pending(_all_gather(whole, self.own(whole), self.handle, async_op=True), whole)

    def start_scatter_sum_in_place(self, whole: Tensor) -> Pending:
        """Afterwards this rank's part holds the sum, and the other parts hold anything."""
        part = self.own(whole)
        if self.size == 1:
            return _pending(None, part)
        if self.memory:
            return _after(self.memory.start_scatter_sum(whole, part), part)
        if between_cpus(whole):
            return _pending(dist.all_reduce(whole, group=self.handle, async_op=True), part)
        return _pending(_reduce_scatter(part, whole, group=self.handle, async_op=True), part)

    def exchange(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> None:
        """Send to and receive from the given ranks, all at once, so that two neighbours cannot wait for each other.

        A CPU goes on before its peers have taken what it sends, until `finish_sends`.
        """
        operations = [dist.P2POp(dist.isend, tensor, group=self.handle, group_peer=peer) for peer, tensor in sends]
        operations += [dist.P2POp(dist.irecv, tensor, group=self.handle, group_peer=peer) for peer, tensor in receives]
        works = dist.batch_isend_irecv(operations) if operations else []
        # gloo gives a work for each operation, and NCCL one for all.
        early = sum(between_cpus(tensor) for _, tensor in sends)
        self._unfinished_sends += works[:early]
        for work in works[early:]:
            work.wait()
        # Each holds its tensor, and no stage of a pipeline is further ahead of its two neighbours than this.
        self.finish_sends(but=2 * self.size)

    def finish_sends(self, but: int = 0) -> None:
        while len(self._unfinished_sends) > but:
            self._unfinished_sends.popleft().wait()
