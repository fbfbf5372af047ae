"""The numbers and timestamps of a video's frames, and the count of those that are missing."""

from yolo9000.errors import format_list

MIN_VARIABLE_RATE_GAPS = 0.1  # with gaps after this fraction of its frames, a video's rate varies
_LISTED_FRAMES = 5


class Timeline:
    """Follows the reads of one video.

    Attributes:
        decoded_count: The number of frames that were decoded.
        damaged_count: The number of frames before the latest one that could not be decoded.
        seconds: The timestamp of the latest frame.
    """

    def __init__(self, frame_rate: float) -> None:
        self._rate = frame_rate
        self.decoded_count = self.damaged_count = 0
        self.seconds = self._reported_seconds = 0.0
        self._first_damaged: list[int] = []
        self._gap_count = self._gap_frame_count = 0

    @property
    def frame_count(self) -> int:
        return self.decoded_count + self.damaged_count

    def add_frame(self, reported_seconds: float, failed_reads: int) -> int:
        """Record a frame that follows `failed_reads` damaged ones. Returns its number."""
        number = self.frame_count + failed_reads
        self._first_damaged += range(self.frame_count, number)
        del self._first_damaged[_LISTED_FRAMES:]
        previous = self.seconds
        if reported_seconds > self._reported_seconds:
            self.seconds = reported_seconds
        elif number:  # OpenCV reports 0 for a frame without a timestamp, as in raw H.264
            self.seconds += (failed_reads + bool(self.decoded_count)) * self._get_interval()
        # Muxers put a gap after the first frame to align the sound.
        if self.decoded_count > 1 and (gap := round((self.seconds - previous) * self._rate)) > 1:
            self._gap_count += 1
            self._gap_frame_count += gap - 1
        self._reported_seconds = reported_seconds
        self.decoded_count += 1
        self.damaged_count += failed_reads
        return number

    def has_unexplained_gaps(self) -> bool:
        """Whether the timestamps of a video with a constant rate skip frames that no read saw."""
        is_variable = self._gap_count > MIN_VARIABLE_RATE_GAPS * self.decoded_count
        return not is_variable and self._gap_frame_count > self.damaged_count

    def get_end_seconds(self) -> float:
        """When the latest frame ends."""
        return self.seconds + self._get_interval()

    def _get_interval(self) -> float:
        """The mean seconds between frames so far, in whole periods of the stated rate."""
        return max(1, round(self.seconds * self._rate / max(1, self.frame_count - 1))) / self._rate

    def describe_damage(self) -> str:
        more = self.damaged_count - len(self._first_damaged)
        numbers = format_list(self._first_damaged) + (f" and {more} more" if more else "")
        return f"frame{'s' * (self.damaged_count > 1)} {numbers}"
