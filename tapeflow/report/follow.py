"""Reading what a running task adds to its log."""

import os

from tapeflow.report.text import drawn_line, size

# A task that writes more than this between two looks would otherwise hold up the display.
_MOST_BYTES = 256 * 1024


class LogFollower:
    """Gives each line of a log once. The log may not exist yet, and may be replaced by another attempt's."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._inode = 0
        self._offset = 0
        self._unfinished = b""

    def skip_to_end(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError:
            return
        self._inode, self._offset = status.st_ino, status.st_size

    def new_lines(self, final: bool = False) -> list[str]:
        """The lines written since the last call; with `final`, also one that lacks its line break."""
        try:
            skipped, news = self._read()
        except OSError:
            skipped, news = 0, b""
        if skipped:
            self._unfinished, news = b"", news.partition(b"\n")[2]
        *lines, unfinished = (self._unfinished + news).split(b"\n")
        if final and unfinished:
            lines.append(unfinished)
        self._unfinished = b"" if final else unfinished[-_MOST_BYTES:]
        notice = [f"[about {size(skipped)} not shown; see {self.path}]"] if skipped else []
        return notice + [drawn_line(line.decode(errors="replace")) for line in lines]

    def _read(self) -> tuple[int, bytes]:
        # Opened each time, since NFS promises fresh contents only to a fresh open.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._inode, self._offset, self._unfinished = status.st_ino, 0, b""
            start = max(self._offset, status.st_size - _MOST_BYTES)
            news = os.pread(descriptor, status.st_size - start, start)
        finally:
            os.close(descriptor)
        skipped, self._offset = start - self._offset, start + len(news)
        return skipped, news
