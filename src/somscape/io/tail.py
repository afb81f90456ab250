"""Reading lines from a pipe or a growing file as they arrive, with resumable checkpoints."""

import codecs
import itertools
import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_BLOCK_BYTES = 2**18
_POLL_INTERVAL_SECONDS = 0.1
MAX_LINE_BYTES = 2**22
#: An input is identified by a prefix of at least this many lines and bytes.
_PREFIX_LINES, _PREFIX_BYTES = 64, 4096

_log = logging.getLogger("somscape")


@dataclass
class Checkpoint:
    """The consumed length of an input, and the prefix that identifies the input."""

    n_bytes: int = 0
    n_lines: int = 0
    prefix: bytes = b""
    #: The bytes after the last line terminator, which the writer may still extend.
    partial_line: bytes = b""

    def advance(self, lines: list[bytes], n_bytes: int) -> None:
        for number, line in enumerate(lines, self.n_lines):
            if number >= _PREFIX_LINES and len(self.prefix) >= _PREFIX_BYTES:
                break
            self.prefix += line
        self.n_bytes += n_bytes
        self.n_lines += len(lines)


class LineTailer:
    """Yields lists of complete lines, and an empty list after each poll without input.

    If the input starts with the prefix of an earlier run's checkpoint, the consumed part is
    skipped. Any other input is treated as the continuation. An unterminated last line is not
    yielded, but stored in the checkpoint.
    """

    def __init__(
        self, path: Path | None, follow: bool, checkpoint: Checkpoint | None = None
    ) -> None:
        self.path, self.follow, self.checkpoint = path, follow, checkpoint or Checkpoint()

    def __iter__(self) -> Iterator[list[bytes]]:
        if self.path is None or not self.path.is_file():
            with open(self.path or sys.stdin.fileno(), "rb", 0, closefd=bool(self.path)) as pipe:
                yield from self._read_pipe_lines(_read_pipe_blocks(pipe))
            return
        while True:
            with self.path.open("rb", 0) as file:
                checkpoint, size = self.checkpoint, os.fstat(file.fileno()).st_size
                yield from self._resume_or_restart(
                    size >= checkpoint.n_bytes
                    and file.read(len(checkpoint.prefix)) == checkpoint.prefix
                )
                file.seek(self.checkpoint.n_bytes)
                yield from self._split_lines(self._read_file_blocks(file, self.path))
            if not self.follow:
                return

    def _resume_or_restart(self, is_replay: bool) -> Iterator[list[bytes]]:
        """Resume from the checkpoint, or flush the previous input's partial line and reset."""
        checkpoint = self.checkpoint
        partial_line, checkpoint.partial_line = checkpoint.partial_line, b""
        if checkpoint.n_lines and is_replay:
            _log.info("Resuming after line %d, where the last run stopped.", checkpoint.n_lines)
        elif checkpoint.n_lines:
            _log.info("The input differs from the last run's, so it is read from the start.")
            if partial_line:
                checkpoint.advance([partial_line], len(partial_line))
                yield [partial_line]
            self.checkpoint = Checkpoint()

    def _read_pipe_lines(self, blocks: Iterator[bytes]) -> Iterator[list[bytes]]:
        head, prefix = b"", self.checkpoint.prefix
        while len(head) < len(prefix) and prefix.startswith(head):
            if (block := next(blocks, None)) is None:
                return  # The input ended within the consumed part.
            head += block
        yield from self._resume_or_restart(head.startswith(prefix))
        n_skipped = self.checkpoint.n_bytes
        while n_skipped > len(head):
            n_skipped -= len(head)
            if (block := next(blocks, None)) is None:
                return
            head = block
        yield from self._split_lines(itertools.chain([head[n_skipped:]], blocks))

    def _read_file_blocks(self, file: BinaryIO, path: Path) -> Iterator[bytes]:
        """Read until the end or, when following, until the file is truncated or rotated."""
        is_logged = False
        while True:
            if (block := file.read(_BLOCK_BYTES)) or not self.follow:
                if not block:
                    return
                yield block
                continue
            if not is_logged:
                _log.info("Waiting for more lines in %s; --no-follow stops at its end.", path)
                is_logged = True
            yield b""
            time.sleep(_POLL_INTERVAL_SECONDS)
            try:
                path_stat = path.stat()
            except FileNotFoundError:  # Between a log's rotation and its next line.
                continue
            if not os.path.samestat(path_stat, os.fstat(file.fileno())):
                yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
                return
            if path_stat.st_size < file.tell():
                return

    def _split_lines(self, blocks: Iterator[bytes]) -> Iterator[list[bytes]]:
        remainder, n_dropped = b"", 0
        for block in blocks:
            data = remainder + block
            codec = get_utf16_codec(self.checkpoint.prefix or data)
            lines = _split_utf16(data, codec) if codec else data.splitlines(keepends=True)
            line_feed = "\n".encode(codec or "ascii")
            # A line that ends in a carriage return may yet get its line feed.
            remainder = lines.pop() if lines and not lines[-1].endswith(line_feed) else b""
            if lines:
                self.checkpoint.advance(lines, sum(map(len, lines)) + n_dropped)
                n_dropped = 0
            if len(remainder) > MAX_LINE_BYTES + 1:  # Truncated, but still detectably too long.
                excess = (len(remainder) - MAX_LINE_BYTES - 2) & -2  # Whole UTF-16 code units.
                remainder = remainder[:MAX_LINE_BYTES] + remainder[MAX_LINE_BYTES + excess :]
                n_dropped += excess
            yield lines
        self.checkpoint.partial_line = remainder


def get_utf16_codec(prefix: bytes) -> str | None:
    return {codecs.BOM_UTF16_LE: "utf_16_le", codecs.BOM_UTF16_BE: "utf_16_be"}.get(prefix[:2])


def _split_utf16(data: bytes, codec: str) -> list[bytes]:
    """Split after line feeds that are aligned to code units."""
    line_feed = re.escape("\n".encode(codec))
    return re.findall(rb"(?s)(?:..)*?" + line_feed + rb"|.+", data)


def _read_pipe_blocks(pipe: BinaryIO) -> Iterator[bytes]:
    """Read on a thread, which is the portable way to wait on a pipe for a limited time."""
    blocks: queue.Queue[bytes | OSError | ValueError] = queue.Queue(2)

    def read() -> None:
        try:
            while block := pipe.read(_BLOCK_BYTES):
                blocks.put(block)
            blocks.put(b"")
        except (OSError, ValueError) as error:
            blocks.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = blocks.get(timeout=_POLL_INTERVAL_SECONDS)
        except queue.Empty:
            yield b""
            continue
        if isinstance(item, Exception):
            raise item
        if not item:
            return
        yield item
