"""Joining the ranks of a run, and the groups that they form."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import product

import torch
import torch.distributed as dist

from megatron_lite.errors import UserError
from megatron_lite.layout import Layout
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.shared_memory import share_memory

# Ranks wait for each other through a compilation, or a save to a slow disk.
TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Groups:
    layout: Layout
    device: torch.device
    world: Group
    tp: Group
    pp: Group
    dp: Group
    # The first and the last stage, which both hold a tied embedding. A middle stage is alone in it.
    ends: Group


@contextmanager
def connect(layout: Layout, device: torch.device | None = None) -> Iterator[Groups]:
    """Join the ranks that torchrun started, unless they are joined already. CPU tensors never travel over NCCL."""
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if size != layout.world_size:
        raise UserError(f"{layout} needs {layout.world_size} ranks, but {size} were started. Change one or the other.")
    device = device or _own_device(layout)
    ours = size > 1 and not dist.is_initialized()
    if ours:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    yield _form_groups(layout, device)
    # Not after an error: closing NCCL would wait for ranks that are stuck in a collective.
    if ours:
        dist.destroy_process_group()


def prepare_driver(layout: Layout) -> None:
    """It has an effect only before anything asks for a GPU, as joining over NCCL does."""
    if layout.tp > 1:
        # One hardware queue starts kernels in the order given: a collective before the product that it hides behind.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")


def _own_device(layout: Layout) -> torch.device:
    prepare_driver(layout)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, found = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= found:
        raise UserError(
            f"local rank {index} has no GPU, since only {found} are visible. "
            "Start fewer ranks on each node, or check CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _form_groups(layout: Layout, device: torch.device) -> Groups:
    tp, pp, dp = range(layout.tp), range(layout.pp), range(layout.dp)
    pipelines = [[layout.rank(t, p, d) for p in pp] for t, d in product(tp, dp)]
    on_cpu = device.type == "cpu"
    groups = Groups(
        layout,
        device,
        world=Group(dist.group.WORLD if layout.world_size > 1 else None),
        tp=_own_group([[layout.rank(t, p, d) for t in tp] for p, d in product(pp, dp)], on_cpu),
        pp=_own_group(pipelines),
        dp=_own_group([[layout.rank(t, p, d) for d in dp] for t, p in product(tp, pp)], on_cpu),
        ends=_own_group([sorted({ranks[0], ranks[-1]}) for ranks in pipelines]),
    )
    # NCCL takes a group's memory at its first call. Later in a step, torch's allocator may have left none.
    for group in (groups.world, groups.tp, groups.dp, groups.ends):
        group.sum(torch.zeros(1, device=device))
    _meet_neighbours(groups.pp, device)
    return groups


def _meet_neighbours(stages: Group, device: torch.device) -> None:
    """NCCL wants all of a group's ranks in its first call. It opens each direction between two ranks at first use, and
    blocks until the peer opens it too. A stage that sent its only micro-batch while awaiting the gradient would hang.
    """
    peers = [peer for peer in (stages.rank - 1, stages.rank + 1) if 0 <= peer < stages.size]
    sends, receives = ([(peer, torch.zeros(1, device=device)) for peer in peers] for _ in range(2))
    stages.exchange(sends, receives)
    stages.finish_sends()


def _own_group(memberships: list[list[int]], try_memory: bool = False) -> Group:
    if len(memberships[0]) == 1:
        return Group(None)
    handles = [dist.new_group(ranks, timeout=TIMEOUT) for ranks in memberships]
    rank = dist.get_rank()
    handle = next((handle for handle, ranks in zip(handles, memberships, strict=True) if rank in ranks), None)
    return Group(handle, share_memory(handle, TIMEOUT.total_seconds()) if handle and try_memory else None)
