"""Reading text files, listing directories, choosing unused names, and writing atomically."""

import errno
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, TextIO, cast

from yolo9000.earlier_results import MARKER, ResultFilter, record_checksum
from yolo9000.errors import InputError, warn_input
from yolo9000.file_types import is_unsupported_image, warn_unsupported_images
from yolo9000.output_locks import LOCK_SUFFIX, get_claims, get_file_state

PathLike = str | os.PathLike[str]

_MAX_TEXT_BYTES = 512 * 2**20  # a list of Open Images' nine million files fits
_RETRY_DELAYS = (0.02, 0.08, 0.4)  # seconds, while another program has a file open


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file. Errors in opening or decoding it become `InputError`s."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def check_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise InputError(
            f"{path} has {size / 2**20:,.0f} MB, and the limit for such a file is "
            f"{limit // 2**20:,} MB. Check that it is the right one."
        )


def read_text(path: Path, limit: int = _MAX_TEXT_BYTES) -> str:
    with open_text(path) as file:
        check_size(path, limit)
        if "\0" in (text := file.read()):
            raise UnicodeError
        return text


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are neither blank nor `#` comments, numbered from 1, with their indents."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    return [(number, line.rstrip()) for number, line in lines if line.strip()[:1] not in ("", "#")]


def read_names(path: Path) -> list[str]:
    """A list of class names. A class's id is its line number from 0, so blank lines are kept."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]


def walk(directory: Path, results: ResultFilter | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each directory, with a separator at its end, and the names of its files, all sorted.

    Links are followed. Hidden files and `__MACOSX` directories are left out. So are the results of
    earlier commands, unless `directory` is itself their directory or lies inside it. Notes list
    those and any images of an unsupported type. A caller that passes `results` makes its own notes.
    """
    visited, result_filter = set(), results or ResultFilter(directory)
    unsupported: list[str] = []
    for parent, directories, names in os.walk(directory, followlinks=True):
        if (inputs := result_filter.select_inputs(Path(parent), names)) is None:
            directories.clear()
            continue
        visited.add(real := os.path.realpath(parent))
        directories[:] = sorted(
            name
            for name in directories
            if not name.startswith((".", "__MACOSX"))
            and not _is_visited_link(Path(real, name), visited)
        )
        prefix, visible = str(Path(parent, "_"))[:-1], sorted(n for n in inputs if n[0] != ".")
        unsupported += (prefix + name for name in filter(is_unsupported_image, visible))
        yield prefix, visible
    if results is None:
        result_filter.warn_ignored()
        warn_unsupported_images(unsupported)


def list_files(directory: Path, results: ResultFilter | None = None) -> Iterator[str]:
    """The path of each file that `walk` finds."""
    return (prefix + name for prefix, names in walk(directory, results) for name in names)


def _is_visited_link(directory: Path, visited: set[str]) -> bool:
    return directory.is_symlink() and os.path.realpath(directory) in visited


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """`name`, `name-2`, `name-3` and so on."""
    yield path
    for number in count(2):
        yield path.with_name(f"{path.name}-{number}")


def make_directory(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make {path}: {error.strerror}. Choose another directory."
        ) from None
    return path


def make_unique_directory(path: Path) -> Path:
    """Make a directory at `path`, or at the first of `path-2`, `path-3` and so on that is free."""
    make_directory(path.parent)
    for directory in generate_numbered_paths(path):
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def find_unused_path(path: Path) -> Path:
    """`a.jpg`, or the first of `a-2.jpg`, `a-3.jpg` and so on that is free."""
    return next(name for name in _generate_file_paths(path) if not os.path.lexists(name))


def find_identical_file(path: Path, content: bytes) -> Path | None:
    """The first of `a.jpg`, `a-2.jpg` and so on that has this content, if any has."""
    used = takewhile(Path.is_file, _generate_file_paths(path))
    return next((name for name in used if name.read_bytes() == content), None)


def _generate_file_paths(path: Path) -> Iterator[Path]:
    return (Path(f"{stem}{path.suffix}") for stem in generate_numbered_paths(path.with_suffix("")))


def get_temporary_path(path: Path, process_id: int | None = None) -> Path:
    """A hidden path next to `path`, which no other process uses."""
    return path.with_name(f".{process_id or os.getpid()}.{path.name}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is completely written.

    If a command has locked `path` and another program has written there since, the content gets
    a numbered name instead.
    """
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        _publish_file(temporary_path, path)
    finally:
        with suppress(FileNotFoundError, PermissionError):
            temporary_path.unlink()


def _publish_file(temporary_path: Path, path: Path) -> None:
    claims, real = get_claims(), path.resolve()
    if real not in claims.states:
        _replace_file(temporary_path, path)
        return
    if get_file_state(real) not in (None, claims.states[real]):
        written = move_to_unused_name(temporary_path, path)
        claims.record_conflict(path, written)
    else:
        written = _replace_file(temporary_path, path)
        claims.states[real] = get_file_state(real)
    if real in claims.checksummed:
        record_checksum(written)


def move_to_unused_name(source: Path, path: Path) -> Path:
    return source.rename(find_unused_path(path))


def create_file(path: Path, content: bytes) -> Path:
    """Write a file under `find_unused_path(path)`, where it appears only once it is complete."""
    temporary_path = get_temporary_path(path.with_name("new"))
    try:
        temporary_path.write_bytes(content)
        return move_to_unused_name(temporary_path, path)
    except OSError as error:
        temporary_path.unlink(missing_ok=True)
        raise OSError(f"Cannot write {path}: {error.strerror}.") from None


def _replace_file(temporary_path: Path, path: Path) -> Path:
    """Rename, with fallbacks. Windows cannot replace a file that another program has open.

    A virus scanner soon closes it, so the rename is retried. Most viewers allow overwriting it in
    place. A spreadsheet allows neither, so the content then goes to a new file, whose path is
    returned in place of `path`.
    """
    for wait in _RETRY_DELAYS:
        with suppress(PermissionError):
            return temporary_path.replace(path)
        time.sleep(wait)
    try:
        shutil.copyfile(temporary_path, path)
    except PermissionError:
        shutil.copyfile(temporary_path, spare := _spare_for(path.absolute()))
        warn_input(
            f"Another program has locked {path}, so its new content is in {spare.name} beside it."
        )
        return spare
    return path


_spare_for = cache(
    find_unused_path
)  # so that saving a file repeatedly creates only one fallback file


class _Pipe:
    """A text stream that discards output once its reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_reader_closed = stream, False
        # Windows gives EINVAL for a closed pipe. A terminal gives EIO once it has hung up.
        self._closed_codes = (errno.EPIPE, errno.EINVAL, *[errno.EIO] * stream.isatty())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._suppress_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._suppress_broken_pipe():
            self._stream.flush()

    @contextmanager
    def _suppress_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in self._closed_codes:
                raise
            self.is_reader_closed = True
            with Path(os.devnull).open("wb") as nowhere:  # for what is still buffered
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def ignore_broken_pipe(stream: TextIO) -> Iterator[TextIO]:
    """Wrap a stream so that a closed pipe does not stop the program."""
    pipe = _Pipe(stream)
    try:
        yield cast(TextIO, pipe)
    finally:
        pipe.flush()


@contextmanager
def open_for_writing(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a text file for writing. It is replaced atomically, unless it is a pipe or a device."""
    make_directory(path.parent)
    options: Any = {"mode": "w", "encoding": encoding, "errors": "backslashreplace"}
    if path.exists() and not path.is_file():
        with path.open(**options) as file, ignore_broken_pipe(file) as pipe:
            yield pipe
    else:
        with (
            write_atomically(path.resolve()) as temporary_path,
            temporary_path.open(**options) as file,
        ):
            yield file


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    """Write atomically. Without an `indent`, it is several times as fast."""
    from msgspec import to_builtins

    with open_for_writing(path) as file:
        file.write(json.dumps(content, indent=indent, default=to_builtins) + "\n")


def is_new_or_empty(path: Path) -> bool:
    """Whether `path` is unused, or is a directory without any file of the user's."""
    if not path.is_dir():
        return not os.path.lexists(path)
    return all(entry.name in (MARKER, LOCK_SUFFIX) for entry in path.iterdir())


def find_free_directory(path: Path) -> Path:
    """`path`, or a numbered name if another program has filled it since it was checked."""
    if (free := next(filter(is_new_or_empty, generate_numbered_paths(path)))) != path:
        get_claims().record_conflict(path, free)
    return free


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that moves to `path`, a new or empty one, once filled."""
    path = path.resolve()
    temporary_path = make_directory(get_temporary_path(path))
    try:
        yield temporary_path
        path = find_free_directory(path)
        if path.is_dir():  # it may be the working directory
            for entry in list(temporary_path.iterdir()):
                entry.rename(path / entry.name)
        else:
            temporary_path.rename(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
