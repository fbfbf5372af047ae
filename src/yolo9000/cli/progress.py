"""The progress of `detect` and the time left: a bar on a terminal, or else occasional lines."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from yolo9000.errors import InputError
from yolo9000.file_types import is_video
from yolo9000.inference.streaming import Result
from yolo9000.inference.video import Video, is_live

FIRST_LINE_SECONDS, MAX_LINE_INTERVAL = 15, 300


def show_progress(results: Iterator[Result], paths: Sequence[str]) -> Iterator[Result]:
    is_endless = any(map(is_live, paths))
    if not sys.stderr.isatty():
        return results if is_endless else _print_progress_lines(results, paths)
    total = None if is_endless else _count_frames(paths)
    return results if total in (0, 1) else _show_progress_bar(results, total)


def _print_progress_lines(results: Iterator[Result], paths: Sequence[str]) -> Iterator[Result]:
    """The time is measured from the first result, which includes the engine's start."""
    start, due, total = 0.0, float(FIRST_LINE_SECONDS), 0
    for index, result in enumerate(results):
        start = start if index else time.monotonic()
        if index and (elapsed := time.monotonic() - start) >= due:
            due, total = elapsed + min(elapsed, MAX_LINE_INTERVAL), total or _count_frames(paths)
            remaining = timedelta(seconds=round(max(total - index - 1, 0) * elapsed / index))
            print(f"Detecting: {index + 1:,} of {total:,} done, {remaining} left", file=sys.stderr)
        yield result


def _show_progress_bar(results: Iterator[Result], total: int | None) -> Iterator[Result]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    counts = [MofNCompleteColumn(), TimeRemainingColumn(), "left"] if total else []
    with Progress(
        *("{task.description}", BarColumn(), *counts),  # type: ignore[arg-type]
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or a piped stdout's lines would go to stderr
    ) as bar:
        task = bar.add_task("Detecting", total=total)
        for result in results:
            yield result
            bar.advance(task)
            if total is None and result.detections is not None:
                bar.update(task, description=escape(f"In view: {result.detections.counts()}"))


def _count_frames(paths: Sequence[str]) -> int:
    return sum(map(_read_frame_count, paths))


def _read_frame_count(path: str) -> int:
    with suppress(InputError):  # it is reported when it is read
        return max(1, Video(path).stated_count) if is_video(path) else 1
    return 1
