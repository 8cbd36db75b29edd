"""Following the reasons for a state upstream, to the edit that began it all."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tapeflow.state import attic
from tapeflow.state.fingerprint import Known
from tapeflow.state.record import DamagedFile, Fingerprint, Record, read_record
from tapeflow.state.staleness import Reason
from tapeflow.state.store import Store
from tapeflow.workflow.graph import Node


class Cause(NamedTuple):
    node: Node
    state: str
    reasons: Sequence[Reason]  # for one that is done: how it differs from the run that its consumer read
    depth: int  # how far upstream it lies from the realization that was asked about


def trace(store: Store, nodes: Sequence[Node], assessments: Known) -> Iterator[Cause]:
    """Each node, followed by the realizations that its reasons lead to. None comes twice."""
    seen: set[Node] = set()
    asked = set(nodes)
    # A node, its depth, and the fingerprint of the consumer that led to it.
    stack: list[tuple[Node, int, Fingerprint | None]] = [(node, 0, None) for node in reversed(nodes)]
    while stack:
        node, depth, consumer = stack.pop()
        found = assessments[node.key]
        if node in seen:
            continue
        reasons: Sequence[Reason] = found.reasons
        record = found.record
        if found.state == "done" and record and consumer:
            earlier = _result_read_by(store, node, consumer)
            reasons, record = _changes_since(store, node, earlier, record, assessments), earlier
        if reasons or found.state != "done" or node in asked:
            if found.state != "done" or consumer:
                seen.add(node)
            yield Cause(node, found.state, reasons, depth)
        upstream = {key for reason in reasons for key in reason.upstream}
        fingerprint = record.fingerprint if record else None
        stack += [(parent, depth + 1, fingerprint) for parent in reversed(node.parents) if parent.key in upstream]


def _result_read_by(store: Store, node: Node, consumer: Fingerprint) -> Record | None:
    """The record, now in the attic, of the result that the consumer read."""
    sources = (source for sources in consumer.inputs.values() for source in sources)
    read = {identity for label, identity in sources if label.startswith(f"{node.key}/")}
    for entry in reversed(attic.entries(store.root, node.key)):
        with suppress(DamagedFile):
            record = read_record(entry.path)
            if record and read <= {f"lineage:{record.lineage}", *(one.identity for one in record.outputs.values())}:
                return record
    return None


def _changes_since(store: Store, node: Node, earlier: Record | None, now: Record, known: Known) -> list[Reason]:
    if earlier is None:
        return [Reason("record", "its output is not the one that was read, which is no longer in the attic")]
    reasons = store.fingerprints.differences(node, earlier.fingerprint, now.fingerprint, known)
    if earlier.invalidated:
        reasons.insert(0, Reason("invalidated", "it was invalidated"))
    return reasons or [Reason("record", "it ran again, unchanged")]
