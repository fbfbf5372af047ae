"""Reading frames from video files, cameras and network streams, without revealing passwords."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from yolo9000.errors import InputError, warn_input
from yolo9000.file_types import describe_content, is_video
from yolo9000.inference.containers import Container, inspect_container
from yolo9000.inference.timeline import Timeline
from yolo9000.parallel import iterate_latest
from yolo9000.passwords import disable_ffmpeg_log_for, redact_credentials

DEFAULT_FRAME_RATE = 25.0
MAX_LIVE_RATE = 240  # a stream that states more is giving the 90 kHz of its clock
UNKNOWN_FRAME_COUNT = 2**30  # FFmpeg writes this when it cannot go back to an AVI's header
TIMEOUT_SECONDS = 10
RECONNECT_SECONDS = 30
RECONNECT_DELAYS = (0.25, 4.0)  # seconds; the delay doubles from the first to the second
# OpenCV fails in the same way on a damaged frame and at the end, where a read takes 15 µs. So a
# video ends after as many failed reads as it should have frames left, within this range.
FAILED_READ_RANGE = (250, 100_000)
SOUND_OVERHANG_SECONDS = 0.2  # by which an ordinary recording's sound outlasts its frames
TRIM_TOLERANCE_FRAMES = 3  # a cut between B-frames also loses those that depend on the other side
_STREAM = re.compile(r"(rtsps?|rtmps?|https?)://", re.IGNORECASE)
_CAMERA_SUFFIXES = (".mjpg", ".mjpeg")


def is_live(source: Any) -> bool:
    """Whether it is a camera's number or a stream's address. A file named `0` is a file."""
    if not isinstance(source, str):
        return isinstance(source, int) and not isinstance(source, bool)
    is_number = re.fullmatch("[0-9]{1,4}", source) and not Path(source).exists()
    return bool(is_number or _STREAM.match(source))


def format_source_name(source: str | int) -> str:
    """The name of a file, camera or stream in results and messages."""
    if not is_live(source):
        return str(source)
    return redact_credentials(str(source)) if _STREAM.match(str(source)) else f"camera {source}"


class Frame(NamedTuple):
    """A frame's number from 0, its time since the start of its video, and its pixels."""

    number: int
    seconds: float
    pixels: np.ndarray


class Video:
    """An open video file, camera or stream.

    Attributes:
        rate: Its frames per second.
        stated_count: The number of frames according to its header; 0 or less if it is endless.
        is_endless: Whether it is a camera or a stream. A video file at an address is not.
    """

    def __init__(self, source: str | int) -> None:
        self._source, self._name, self._is_file = (
            source,
            format_source_name(source),
            not is_live(source),
        )
        self._container = self._inspect_file() if self._is_file else Container()
        self._open()
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        is_known = rate > 0 and (self._is_file or rate <= MAX_LIVE_RATE)
        self.rate = rate if is_known else DEFAULT_FRAME_RATE
        self.is_endless = not self._is_file and self.stated_count <= 0
        self._timeline, self._closed = Timeline(self.rate), threading.Event()

    def read_frames(self) -> Iterator[Frame]:
        """The frames, in RGB. Damaged ones are skipped, with a note.

        An endless source gives only its newest frame, whose time is that of its arrival.
        """
        frames = self._read_newest() if self.is_endless else self._read_to_end()
        try:
            for number, seconds, pixels in frames:
                yield Frame(number, seconds, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        finally:
            self._closed.set()
            if self._timeline.damaged_count:
                warn_input(
                    f"Skipped the damaged {self._timeline.describe_damage()} of {self._name}."
                )

    def _inspect_file(self) -> Container:
        try:
            return inspect_container(Path(self._name))
        except OSError as error:
            raise InputError(
                f"Cannot read the video {self._name}: {error.strerror}. Check the path."
            ) from None

    def _open(self) -> None:
        if self._is_file:
            self._capture = cv2.VideoCapture(str(Path(self._name).absolute()), cv2.CAP_FFMPEG)
        else:
            self._capture = _open_capture(self._source)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # some versions of OpenCV leave it off
        count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        self.stated_count = count if count < UNKNOWN_FRAME_COUNT else 0

    def _read(self) -> Iterator[Frame]:
        """The BGR frames of the open capture, up to its end or its timeout."""
        timeline, origin = self._timeline, 0.0
        try:
            while read := self._read_past_damage():
                pixels, failed_reads = read
                seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                if self._container.kind == "avi" and not timeline.frame_count + failed_reads:
                    origin = seconds  # AVI has only decoding times, which B-frames delay
                number = timeline.add_frame(seconds - origin, failed_reads)
                yield Frame(number, timeline.seconds, pixels)
        finally:
            self._capture.release()

    def _read_past_damage(self) -> tuple[np.ndarray, int] | None:
        """The next frame that can be decoded, and the number of failed reads before it."""
        fewest, most = FAILED_READ_RANGE
        remaining = self.stated_count - self._timeline.frame_count
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for failed_reads in range(min(max(fewest, remaining), most)):
            succeeded, pixels = self._capture.read()
            if succeeded:
                return pixels, failed_reads
            if self._closed.is_set() or (not self._is_file and time.monotonic() >= deadline):
                break
        return None

    def _read_to_end(self) -> Iterator[Frame]:
        yield from self._read()
        count, name = self._timeline.frame_count, self._name
        is_complete = not self._has_missing_frames()
        if self._container.is_truncated:
            if not (is_complete and 0 < self.stated_count <= count):
                raise InputError(
                    f"Cannot read the video {name} past frame {count}: the file is truncated. "
                    "Copy it again from its source, if that is complete."
                )
            warn_input(f"{name} lacks its last bytes, so its last frames may be missing.")
        elif not count:
            description = describe_content(Path(name)) if self._is_file else None
            raise InputError(
                f"Cannot read the video {name}: it is {description}. Give a video."
                if description
                else f"Cannot read the video {name}: OpenCV decodes no frame of it. "
                "If a video player opens it, convert it to H.264."
            )
        elif not is_complete:
            shortfall = f"{count} of the {self.stated_count} frames that its header states"
            if not self._is_file:
                raise InputError(f"{name} ended after {shortfall}. Download it, and give the file.")
            warn_input(
                f"{name} has only {shortfall}. The others are damaged or were never recorded, "
                "as when the sound is longer."
            )

    def _has_missing_frames(self) -> bool:
        """Whether frames were lost although no read failed, or after the last one that worked."""
        timeline, kind = self._timeline, self._container.kind
        if (missing := self.stated_count - timeline.frame_count) <= 0:
            return False
        if kind == "mp4":
            trimmed = self.stated_count - self._container.shown_seconds * self.rate
            return trimmed < 0.5 or missing > trimmed + TRIM_TOLERANCE_FRAMES
        tolerance = 0.5 / self.rate if kind == "avi" else SOUND_OVERHANG_SECONDS
        missing_seconds = self.stated_count / self.rate - timeline.get_end_seconds()
        return missing_seconds > tolerance or (self._is_file and timeline.has_unexplained_gaps())

    def _read_newest(self) -> Iterator[Frame]:
        for _, arrival_seconds, frame in iterate_latest(self._read_reconnecting()):
            yield frame._replace(seconds=arrival_seconds)

    def _read_reconnecting(self) -> Iterator[Frame]:
        frames = self._read()
        if (first := next(frames, None)) is None:
            raise InputError(f"No frame came from {self._name}. Check it in a video player.")
        frame = first
        while True:
            yield frame
            yield from frames
            count = self._timeline.frame_count
            if self._closed.is_set() or not (reconnected := self._reconnect()):
                return
            frame, frames = reconnected
            if self._is_replay(first, frame):
                return
            warn_input(f"Reconnected to {self._name} after {count} frames.")

    def _reconnect(self) -> tuple[Frame, Iterator[Frame]] | None:
        """The first frame of a new connection, and the rest. None if the reader has closed."""
        count, deadline = self._timeline.frame_count, time.monotonic() + RECONNECT_SECONDS
        delay, max_delay = RECONNECT_DELAYS
        warn_input(f"No more frames came from {self._name} after {count}. Reconnecting.")
        while not self._closed.wait(delay):
            with suppress(InputError):
                self._open()
                if frame := next(frames := self._read(), None):
                    return frame, frames
            if time.monotonic() >= deadline:
                raise InputError(
                    f"Lost {self._name} after {count} frames, and could not reconnect within "
                    f"{RECONNECT_SECONDS} seconds. Check the camera and its connection."
                )
            delay = min(2 * delay, max_delay)
        return None

    def _is_replay(self, first: Frame, reconnected: Frame) -> bool:
        """Whether a new connection starts a recording again, such as a file that has no index."""
        is_named_file = is_video(self._name) and not self._name.lower().endswith(_CAMERA_SUFFIXES)
        is_same = is_named_file and np.array_equal(first.pixels, reconnected.pixels)
        return is_same or self.stated_count > 0


def _open_capture(source: str | int) -> Any:
    name, address = format_source_name(source), _STREAM.match(str(source))
    disable_ffmpeg_log_for(str(source))
    log: Any = getattr(cv2.utils, "logging", cv2)  # its module depends on the version
    level = log.getLogLevel()
    log.setLogLevel(0)  # OpenCV would log the address too
    try:
        if address:
            wait = 1000 * TIMEOUT_SECONDS
            limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, wait, cv2.CAP_PROP_READ_TIMEOUT_MSEC, wait]
            url = address[0].lower() + address.string[address.end() :]
            capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, limits)
        else:
            capture = cv2.VideoCapture(int(source))
    finally:
        log.setLogLevel(level)
    if not capture.isOpened():
        hint = (
            "Check the address, user and password. In a password, write / ? # as %2F %3F %23"
            if address
            else "Check that it is connected and free, and that this program may use it"
        )
        raise InputError(f"Cannot open {name}. {hint}.")
    return capture
