"""The records of files, folders, wildcards, URLs and Hugging Face datasets, as one stream."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from megatron_lite.data import streams
from megatron_lite.data.fields import BadRecord, text_at
from megatron_lite.data.records import Format, Records, read_records, suffix_format
from megatron_lite.data.storage import RemoteStream, find_files, is_remote
from megatron_lite.errors import UserError, suggest, warn

T = TypeVar("T")

DATASET_PREFIX = "dataset:"

_NOT_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e)([-_][a-z]+)?(\.txt|\.md|\.rst)?|_success|dataset_infos?\.json)$|\.meta\.json$",
    re.IGNORECASE,
)
_BAD_RECORDS_TO_SHOW = 5


class Corpus:
    """`read` counts every record met so far, and `malformed` those of them that were skipped."""

    def __init__(
        self,
        inputs: Sequence[str],
        *,
        format: Format | None = None,
        columns: Sequence[str] = (),
        skip_bad: bool = False,
    ) -> None:
        self._format, self._columns, self._skip_bad = format, columns, skip_bad
        self.paths = [path for name in inputs for path in _expand(name)]
        self.read = self.malformed = self._files_done = 0
        self._file: io.BufferedReader | None = None

    def map(self, extract: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """What `extract` makes of each record. It raises BadRecord for one that it cannot use."""
        for done, path in enumerate(self.paths):
            self._files_done, number = done, 0
            try:
                for number, record in self._records(path):
                    self.read += 1
                    try:
                        if isinstance(record, BadRecord):
                            raise record
                        yield extract(record)
                    except BadRecord as fault:
                        self._skip(f"{path}:{number}: {fault}")
            except streams.DAMAGE as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise UserError(
                    f"{path}:{number + 1}: the file is truncated or damaged ({error}). Copy it again."
                ) from None

    def share_done(self) -> float:
        """A rough measure for a progress bar."""
        file, within = self._file, 0.0
        if file and not file.closed and file.seekable():
            size = file.raw.size if isinstance(file.raw, RemoteStream) else os.fstat(file.fileno()).st_size
            within = file.tell() / size if size else 0.0
        return (self._files_done + within) / len(self.paths)

    def refuse_to_overwrite(self, outputs: Iterable[Path]) -> None:
        inputs = {os.path.realpath(path) for path in self.paths}
        for output in outputs:
            if os.path.realpath(output) in inputs:
                raise UserError(f"{output} is both an input and an output. Write to another folder.")

    def _records(self, path: str) -> Records:
        if path.startswith(DATASET_PREFIX):
            yield from _dataset_rows(path)
            return
        with streams.open_bytes(path) as self._file:
            yield from read_records(self._file, path, self._format, self._columns)

    def _skip(self, message: str) -> None:
        if not self._skip_bad:
            raise UserError(f"{message}, or give --skip-bad to leave out and count such records.") from None
        self.malformed += 1
        if self.malformed <= _BAD_RECORDS_TO_SHOW:
            warn(f"{message}. Skipped" + "; further ones are only counted" * (self.malformed == _BAD_RECORDS_TO_SHOW))


def read_documents(inputs: Sequence[str | Path], key: str = "text") -> Iterator[str]:
    """The texts that are not empty."""
    return filter(None, Corpus([str(name) for name in inputs]).map(lambda record: text_at(record, key)))


def _expand(name: str) -> list[str]:
    if name.startswith(DATASET_PREFIX):
        return [name]
    found = find_files(name)
    if not found:
        dataset = "" if is_remote(name) else f" For a Hugging Face dataset, write {DATASET_PREFIX}NAME."
        raise UserError(f"there is no file at {name}. Check the path.{dataset}")
    if len(found) == 1 or (re.search(r"[*?[][^/]*$", name) and not os.path.isdir(name)):
        return found
    saved, others = _saved_datasets(found)
    if saved and (loose := [path for path in others if suffix_format(path) and not _NOT_DATA.search(path)]):
        warn(f"left out {len(loose)} files that are no part of a saved dataset, such as {loose[0]}. Name them too")
    return saved or _data_files(name, found)


def _data_files(folder: str, found: list[str]) -> list[str]:
    candidates = [path for path in found if not _NOT_DATA.search(path)]
    data = [path for path in candidates if suffix_format(path)] or candidates
    if not data:
        raise UserError(f"{folder} holds no data files. Check the path.")
    if others := sorted(set(candidates).difference(data)):
        warn(f"left out {len(others)} files of no known format, such as {others[0]}. A wildcard would take them")
    return data


def _saved_datasets(found: list[str]) -> tuple[list[str], list[str]]:
    """The files that `save_to_disk` lists, of several splits those for training; and the files outside its folders."""
    listed = {os.path.dirname(path): _listed_in(path) for path in found if os.path.basename(path) == "state.json"}
    listed = {folder: files for folder, files in listed.items() if files}
    wholes = {os.path.dirname(path) for path in found if os.path.basename(path) == "dataset_dict.json"}
    others = [path for path in found if os.path.dirname(path) not in listed and os.path.dirname(path) not in wholes]
    for whole in sorted(wholes):
        splits = {os.path.basename(folder): folder for folder in listed if os.path.dirname(folder) == whole}
        if len(splits) > 1:
            if splits.pop("train", None) is None:
                raise UserError(f"{whole} has no train split. Name a split's folder. {suggest('', splits)}")
            listed = {folder: files for folder, files in listed.items() if folder not in splits.values()}
    return [path for files in listed.values() for path in files], others


def _listed_in(state: str) -> list[str]:
    try:
        with streams.open_bytes(state) as file:
            return [state.removesuffix("state.json") + entry["filename"] for entry in json.load(file)["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return []


def _dataset_rows(address: str) -> Records:
    """Stream `dataset:NAME[:CONFIG[:SPLIT]]`."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"reading {address} needs the datasets library: install 'tapeflow[datasets]'.") from None
    name, config, split = [*address.removeprefix(DATASET_PREFIX).split(":"), "", ""][:3]
    try:
        yield from enumerate(datasets.load_dataset(name, config or None, split=split or "train", streaming=True), 1)
    except Exception as error:  # It raises whatever its builders and transports do.
        raise UserError(f"cannot read {address}: {error}. The form is {DATASET_PREFIX}NAME[:CONFIG[:SPLIT]].") from None
