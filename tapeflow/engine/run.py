"""The loop of a run: start what may start, hear how attempts end, and decide what follows."""

import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tapeflow.engine import events
from tapeflow.engine.conclude import conclude, explain_failure, logs_of
from tapeflow.engine.queue import Frontier, ReadyQueue
from tapeflow.engine.resources import Share
from tapeflow.engine.start import AlreadyDone, ClaimLost, Starter
from tapeflow.engine.stop import is_local
from tapeflow.engine.watch import Watch, Watcher
from tapeflow.engine.work import Work
from tapeflow.errors import TapeflowError, short_path
from tapeflow.state import attempt as journal
from tapeflow.state.attempt import Attempt, latest_attempt
from tapeflow.state.observe import Sighting
from tapeflow.workflow.graph import Node

INTERRUPTED = 130

_FIRST_BACK_OFF = 1.0
_LONGEST_BACK_OFF = 300.0


def execute(work: Work, emit: events.Emit, replaceable: Collection[Node] | None) -> int:
    """Do the work, and give the exit status. Only the results of `replaceable` are replaced; None allows all."""
    began = time.monotonic()
    emit(events.Begun([node.key for node in work.nodes], work.done))
    if not work.nodes:
        emit(events.Ended(0))
        return 0
    engine = _Engine(work, emit, replaceable)
    work.store.packages.build(work.nodes, lambda text: emit(events.Notice(text)))
    with _counting_interrupts() as interrupts:
        left_running = engine.run(interrupts)
    emit(events.Ended(time.monotonic() - began, bool(interrupts), left_running))
    return INTERRUPTED if interrupts else int(bool(engine.failed))


@contextmanager
def _counting_interrupts() -> Iterator[list[int]]:
    """Gives a list that grows with each Ctrl-C or SIGTERM, so that neither can strike in the middle of a step."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Engine:
    """A node waits for its parents, is due, perhaps waits for a path or a retry, is ready, is watched, is decided."""

    def __init__(self, work: Work, emit: events.Emit, replaceable: Collection[Node] | None) -> None:
        self._work, self._store, self._forks, self._emit = work, work.store, work.forks, emit
        self._detach = work.options.detach
        self._order = {node: index for index, node in enumerate(work.nodes)}
        self._frontier = Frontier(work.nodes)
        self._ready = ReadyQueue(work.machine, self._order)
        self._starter = Starter(work, emit, replaceable)
        self._watcher = Watcher()
        self._undecided = set(work.nodes)
        self._due = deque(filter(self._frontier.is_due, work.nodes))
        self._put_off: dict[Node, float] = {}  # -> the earliest time at which it may be ready
        self._leading: set[Node] = set()  # watched, with children that need not wait for the end
        self._settled: dict[Node, int] = {}  # -> the number of the last attempt whose end has been dealt with
        self._retries: Counter[Node] = Counter()
        self._said: set[str] = set()
        self._halted = False
        self.failed: set[Node] = set()

    def run(self, interrupts: list[int]) -> int:
        """Gives the number of attempts that are left running."""
        try:
            self._adopt_earlier_attempts()
            while True:
                if interrupts:
                    self._interrupt(at_once=len(interrupts) > 1)
                elif not self._halted:
                    self._advance(interrupts)
                if self._is_over(bool(interrupts)):
                    return len(self._watcher.watches)
                for watch, sighting in sorted(self._watcher.wait(), key=lambda news: self._order[news[0].node]):
                    self._hear(watch, sighting)
        finally:
            self._watcher.abandon()

    def _is_over(self, interrupted: bool) -> bool:
        watches = self._watcher.watches
        if interrupted:
            return not self._watcher.local()
        if self._detach:
            return self._halted or all(node in watches and self._is_submitted(node) for node in self._undecided)
        return not any(watch.own for watch in watches.values()) if self._halted else not self._undecided

    def _is_submitted(self, node: Node) -> bool:
        return bool(self._watcher.watches[node].attempt.job) and node not in self._leading

    def _interrupt(self, at_once: bool) -> None:
        self._halted = True
        if self._watcher.local():
            self._say_once("Stopping the tasks, which may save their work first. Press Ctrl-C again to kill them.")
        self._watcher.interrupt(at_once)

    def _adopt_earlier_attempts(self) -> None:
        for node in self._work.nodes:
            if attempt := latest_attempt(self._store.root, node.key):
                if attempt.verdict:
                    self._settled[node] = attempt.number
                else:
                    self._follow(node, attempt, inherited=True)

    def _follow(self, node: Node, attempt: Attempt, inherited: bool = False) -> None:
        """Watch an attempt that this engine did not start."""
        watch = Watch(node, attempt, own=False, inherited=inherited)
        watch.remarks = ["adopted" if watch.is_ours else "adopted from another run"]
        if watch.is_ours and (attempt.claim.cluster or is_local(attempt)):
            watch.share = self._work.machine.charge(self._work.machine.need_of(self._work.demands[node]))
        self._forks.protect(node)
        self._watcher.add(watch)

    def _advance(self, interrupts: list[int]) -> None:
        self._release_followers()
        for node, earliest in list(self._put_off.items()):
            if earliest <= time.monotonic():
                del self._put_off[node]
                self._enqueue(node)
        while True:
            while self._due:
                self._consider(self._due.popleft())
            for node, share in self._ready.admit(lambda: self._halted or bool(interrupts)):
                if not self._start(node, share):
                    self._work.machine.give_back(share)
            self._release_followers()
            if not self._due:
                break
        if self._ready.waits_for_others:
            self._say_once("Waiting for GPUs that the tasks of another run hold on this machine.")

    def _consider(self, node: Node) -> None:
        """Nothing above the node is left to wait for."""
        if node not in self._undecided:
            return
        if node in self._watcher.watches:
            self._lead(node)
        elif self._work.assessments[node.key].state != "pending" and self._store.recheck(node).state == "done":
            self._succeed(node, events.Skipped(node.key))
        else:
            self._enqueue(node)

    def _enqueue(self, node: Node) -> None:
        """Make the node ready, or put it off until the next look."""
        absent = self._forks.absent(node)
        for path, parent in absent.items():
            if parent not in self._undecided:
                whose = parent.key if parent else "its input"
                return self._fail(node, events.Failed(node.key, f"{whose} has ended without {short_path(path)}"))
        if (absent and not self._detach) or self._has_readers(node):
            self._put_off[node] = 0
        else:
            self._ready.add(node, self._work.machine.need_of(self._work.demands[node]))
        return None

    def _has_readers(self, node: Node) -> bool:
        """Whether starting afresh would take the node's folder from under a task that runs."""
        reader = next((child for child in self._frontier.children[node] if child in self._watcher.watches), None)
        if reader is None or self._store.recheck(node).lineage:
            return False
        self._say_once(f"{node.key} must run again, and waits for {reader.key}, which reads it, to end.")
        return True

    def _start(self, node: Node, share: Share) -> bool:
        """Gives whether the share is now in use."""
        if node not in self._undecided:
            return False
        previous = latest_attempt(self._store.root, node.key)
        if previous and previous.number > self._settled.get(node, 0):
            self._follow(node, previous)
            self._lead(node)
            return False
        try:
            watch = self._starter.start(node, share, previous, self._dependencies(node))
        except ClaimLost:
            self._enqueue(node)
        except AlreadyDone:
            self._succeed(node, events.Skipped(node.key))
        except TapeflowError as error:
            self._fail(node, events.Failed(node.key, error.message))
        except OSError as error:
            self._give_up(node, "it could not be started", error)
        else:
            self._watcher.add(watch)
            self._lead(node)
            if watch.launcher or watch.attempt.job:
                remark = watch.attempt.job and f"job {watch.attempt.job}"
                watch.phase = "running" if watch.launcher else "queued"
                self._hear(watch, Sighting(watch.attempt, watch.phase, remark=remark))
            return True
        return False

    def _dependencies(self, node: Node) -> list[str]:
        """With --detach, the jobs that the node's job must follow. A fork follows its parent however that ends."""
        watches, absent = self._watcher.watches, self._forks.absent(node).values()
        return [
            f"{'afterany' if fork else 'afterok'}:{watches[parent].attempt.job}"
            for parent in (node.parents if self._detach else ())
            if parent in watches and (not (fork := self._forks.is_fork(node, parent)) or parent in absent)
        ]

    def _followers(self, node: Node) -> list[Node]:
        """The children that need not wait for the node's end."""
        if self._detach:
            return self._frontier.children[node]
        demand = self._work.demands[node]
        if not self._forks.awaited or (demand.retries and not demand.resume):  # a retry would disown the forks
            return []
        return [child for child in self._frontier.children[node] if self._forks.is_fork(child, node)]

    def _lead(self, node: Node) -> None:
        if self._followers(node):
            self._leading.add(node)

    def _release_followers(self) -> None:
        for node in list(self._leading):
            watch = self._watcher.watches[node]
            attempt = watch.attempt
            if attempt.job or (not self._detach and (watch.own or attempt.started)):
                self._leading.remove(node)
                if watch.own or self._store.is_current(node, attempt.claim.token):
                    self._forks.protect(node)
                    self._due.extend(child for child in self._followers(node) if self._frontier.release(node, child))

    def _hear(self, watch: Watch, sighting: Sighting) -> None:
        node = watch.node
        if sighting.phase == "ended":
            try:
                self._end(watch, sighting)
            except OSError as error:
                self._give_up(node, "its end could not be recorded; the next run will do that", error)
            return
        watch.inherited = False
        if sighting.phase == "queued":
            self._emit(events.Queued(node.key, sighting.remark))
        elif watch.own or node in self._undecided:
            remark = ", ".join(filter(None, (sighting.remark, *watch.remarks)))
            self._emit(events.Started(node.key, self._store.folder(node), watch.attempt.started or watch.since, remark))

    def _end(self, watch: Watch, sighting: Sighting) -> None:
        node = watch.node
        self._leading.discard(node)
        try:
            ended = conclude(self._store, node, sighting)
        finally:
            if watch.share:
                self._work.machine.give_back(watch.share)
                watch.share = None
        if ended is None:
            watch.phase = "running"
            self._watcher.add(watch)
            return
        self._settled[node] = ended.attempt.number
        if node not in self._undecided or not self._frontier.is_due(node):
            return
        if ended.verdict == journal.DONE and (watch.own or self._store.recheck(node).state == "done"):
            self._succeed(node, events.Finished(node.key, ended.attempt.seconds))
        elif ended.verdict == journal.INTERRUPTED and self._halted:
            pass
        elif watch.own or not (watch.inherited or _says_nothing_of_the_task(ended)):
            self._retry_or_fail(node, ended)
        elif self._store.recheck(node).state == "done":
            self._succeed(node, events.Skipped(node.key))
        else:
            self._enqueue(node)

    def _retry_or_fail(self, node: Node, ended: Sighting) -> None:
        folder, allowed = self._store.folder(node), self._work.demands[node].retries
        reason = explain_failure(ended, folder)
        if self._halted or self._detach or ended.verdict == journal.CANCELLED or self._retries[node] >= allowed:
            self._fail(node, events.Failed(node.key, reason, logs_of(ended.attempt, folder)))
            return
        delay = min(_FIRST_BACK_OFF * 2 ** min(self._retries[node], 16), _LONGEST_BACK_OFF)
        self._retries[node] += 1
        self._put_off[node] = time.monotonic() + delay
        self._emit(events.Retrying(node.key, reason, self._retries[node], allowed, delay))

    def _succeed(self, node: Node, event: events.Event) -> None:
        self._undecided.discard(node)
        self._emit(event)
        self._due.extend(child for child in self._frontier.children[node] if self._frontier.release(node, child))

    def _fail(self, node: Node, event: events.Failed) -> None:
        self.failed.add(node)
        self._undecided.discard(node)
        self._halted |= self._work.options.fail_fast
        self._emit(event)
        below = [node]
        while below:
            parent = below.pop()
            for child in self._frontier.children[parent]:
                if child in self._undecided and not (parent is node and self._may_outlive(child, node)):
                    self._undecided.remove(child)
                    self._emit(events.Blocked(child.key, node.key))
                    below.append(child)

    def _may_outlive(self, child: Node, failed: Node) -> bool:
        """A fork needs only its path, once this run has begun the parent's folder."""
        return self._forks.is_fork(child, failed) and not self._frontier.waits_for(child, failed)

    def _give_up(self, node: Node, what: str, error: OSError) -> None:
        """The disk has failed us, so nothing more is started. What runs may still finish."""
        self._halted = True
        where = f"{short_path(str(error.filename))}: " if error.filename else ""
        self._fail(node, events.Failed(node.key, f"{what}: {where}{error.strerror or error}"))
        self._say_once("Starting nothing more. Finished work is safe: put the cause right, and run again.")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._emit(events.Notice(text))


def _says_nothing_of_the_task(ended: Sighting) -> bool:
    """Whether another engine's attempt ended for that engine's own reasons, or with a result that is not ours."""
    unstarted = ended.verdict == journal.LOST and not ended.attempt.started
    return unstarted or ended.verdict in (journal.DONE, journal.INTERRUPTED, journal.RELEASED)
