"""Gathers and sums between CPU ranks on one machine, which gloo would send through TCP at several times the cost.

Each rank has two outboxes that all the others can read. In a round it fills one, tells the others, waits to be told
by them, and reads theirs. Rounds take turns in the two outboxes: a peer that has posted in a round has finished reading
the one before, so nothing is overwritten too soon. Telling goes through sockets, which order the memory accesses,
let a waiting rank sleep, and close when a rank dies.
"""

import ctypes
import mmap
import os
import secrets
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

_OUTBOX_BYTES = 2**23
# Each rank holds three file descriptors for each peer.
_MOST_RANKS = 16
_MFD_CLOEXEC = 1
_NUMBER, _CREDENTIALS = struct.Struct("q"), struct.Struct("iII")


class SharedMemory:
    def __init__(
        self, rank: int, outboxes: list[Tensor], outgoing: list[socket.socket], incoming: list[socket.socket]
    ) -> None:
        self._rank, self._size = rank, len(outboxes)
        self._outgoing, self._incoming = outgoing, incoming
        # A step has few shapes, and making the views would take as long as copying into them.
        self._views = lru_cache(128)(partial(_views, outboxes))
        self._peers = [peer for peer in range(self._size) if peer != rank]
        self._rounds = 0
        # The latest round, until it has been read: its size in bytes, and what reads it.
        self._unread: tuple[int, Callable[[], None]] | None = None

    def __del__(self) -> None:
        for link in self._outgoing + self._incoming:
            link.close()

    def start_gather(self, whole: Tensor) -> Callable[[], None]:
        """Fill in the other ranks' parts. Gives what waits for that."""

        def read(parts: Sequence[Tensor], boxes: list[Tensor]) -> None:
            for peer in self._peers:
                parts[peer].copy_(boxes[peer])

        for run in _runs(whole.view(self._size, -1), _OUTBOX_BYTES):
            parts = run.unbind()
            boxes = self._next_outboxes(parts[self._rank])
            boxes[self._rank].copy_(parts[self._rank])
            self._post(whole.nbytes, partial(read, parts, boxes))
        return partial(self._finish, self._rounds)

    def start_scatter_sum(self, whole: Tensor, total: Tensor) -> Callable[[], None]:
        """Sum all ranks' terms of this rank's part into `total`, which may be that very part."""

        def read(terms: list[Tensor], sums: Tensor) -> None:
            if len(terms) == 2:
                torch.add(*terms, out=sums)
            else:
                # In one sum, so that bf16 is rounded once.
                torch.sum(torch.stack(terms), 0, out=sums)

        most = _OUTBOX_BYTES // self._size
        for parts, sums in zip(_runs(whole.view(self._size, -1), most), _runs(total.view(-1), most), strict=True):
            boxes = self._next_outboxes(parts)
            for peer in self._peers:
                boxes[self._rank][peer].copy_(parts[peer])
            terms = [(box if peer != self._rank else parts)[self._rank] for peer, box in enumerate(boxes)]
            self._post(whole.nbytes, partial(read, terms, sums))
        return partial(self._finish, self._rounds)

    def _next_outboxes(self, like: Tensor) -> list[Tensor]:
        self._finish(self._rounds)
        self._rounds += 1
        return self._views(self._rounds % 2, like.dtype, like.shape)

    def _post(self, size: int, read: Callable[[], None]) -> None:
        self._unread = size, read
        try:
            for link in self._outgoing:
                link.sendall(_NUMBER.pack(size))
        except OSError as error:
            raise _lost(error) from None

    def _finish(self, round_number: int) -> None:
        if self._unread is None or round_number != self._rounds:
            return
        (size, read), self._unread = self._unread, None
        with torch.profiler.record_function("shared_memory:wait"):
            sizes = {_receive(link) for link in self._incoming}
        if sizes != {size}:
            raise RuntimeError(f"ranks disagree on a collective: this one has {size} bytes, the others {sizes}.")
        read()


def _runs(parts: Tensor, most_bytes: int) -> Sequence[Tensor]:
    """Cut along the last dimension into what one round can carry."""
    most = most_bytes // parts.element_size()
    return [parts] if parts.shape[-1] <= most else parts.split(most, dim=-1)


def _views(outboxes: list[Tensor], turn: int, dtype: torch.dtype, shape: torch.Size) -> list[Tensor]:
    return [both[turn].view(dtype)[: shape.numel()].view(shape) for both in outboxes]


def _receive(link: socket.socket) -> int:
    try:
        message = link.recv(_NUMBER.size)
    except OSError as error:
        raise _lost(error) from None
    if not message:
        raise _lost("Connection closed by peer")
    return _NUMBER.unpack(message)[0]


def _lost(reason: object) -> RuntimeError:
    """Not an OSError, which would be shown as a fault in the user's files."""
    return RuntimeError(f"a rank on this machine did not answer: {reason}")


def share_memory(group: dist.ProcessGroup, seconds: float) -> SharedMemory | None:
    """Collective. All ranks get None unless each can reach each, which is also what shows that they share a machine."""
    rank, size = group.rank(), group.size()
    if sys.platform != "linux" or size > _MOST_RANKS:
        return None
    tickets = torch.zeros(size, dtype=torch.int64)
    tickets[rank] = secrets.randbits(63)
    dist.all_reduce(tickets, group=group)
    # Abstract names, and memory without a name: a killed run leaves nothing behind.
    addresses = [f"\0megatron-lite-{ticket}" for ticket in tickets.tolist()]
    outboxes: dict[int, Tensor] = {}
    outgoing: list[socket.socket] = []
    incoming: list[socket.socket] = []

    with ExitStack() as links, ExitStack() as listening:
        listener = listening.enter_context(_socket(seconds))

        def listen() -> None:
            listener.bind(addresses[rank])
            listener.listen()

        def offer() -> None:
            descriptor = _new_memory()
            listening.callback(os.close, descriptor)
            os.ftruncate(descriptor, 2 * _OUTBOX_BYTES)
            outboxes[rank] = _mapped(descriptor)
            for address in addresses[:rank] + addresses[rank + 1 :]:
                outgoing.append(links.enter_context(_socket(seconds)))
                outgoing[-1].connect(address)
                socket.send_fds(outgoing[-1], [_NUMBER.pack(rank)], [descriptor])

        def accept() -> None:
            for _ in range(size - 1):
                incoming.append(links.enter_context(listener.accept()[0]))
                incoming[-1].settimeout(seconds)
                peer, descriptor = _offer_of(incoming[-1])
                listening.callback(os.close, descriptor)
                outboxes[peer] = _mapped(descriptor)

        if not all(_all_manage(step, group) for step in (listen, offer, accept)):
            return None
        links.pop_all()
    return SharedMemory(rank, [outboxes[peer] for peer in range(size)], outgoing, incoming)


def _all_manage(step: Callable[[], None], group: dist.ProcessGroup) -> bool:
    failures = torch.zeros(1)
    try:
        step()
    except OSError:
        failures += 1
    dist.all_reduce(failures, group=group)
    return not failures


def _socket(seconds: float) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    link.settimeout(seconds)
    return link


def _offer_of(link: socket.socket) -> tuple[int, int]:
    """The rank at the other end, and its memory."""
    _, user, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError("anyone can connect to an abstract name")
    message, descriptors, _, _ = socket.recv_fds(link, _NUMBER.size, 1)
    if not descriptors:
        raise OSError("no file descriptor was left for it")
    return _NUMBER.unpack(message)[0], descriptors[0]


def _new_memory() -> int:
    """conda's builds of Python have no `os.memfd_create`, but any C library that torch runs on has."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"megatron-lite", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _mapped(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 2 * _OUTBOX_BYTES), dtype=torch.uint8).view(2, -1)
