"""What an audit finds, and its CSV file."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from yolo9000.csv_files import open_csv_writer
from yolo9000.data.sample import Sample

CSV_HEADING = "image,issue,label,suggested,score,x0,y0,x1,y1,split"
MIN_SCORE = 0.02  # of a suspect that is listed
LIKELY_SCORE = 0.5


class Issue(StrEnum):
    """The kinds of label error."""

    WRONG_CLASS = "wrong class"
    OUTLIER = "outlier"
    NEAR_DUPLICATE = "near duplicate"
    MISSING_BOX = "missing box"
    MISPLACED_BOX = "misplaced box"


@dataclass(frozen=True, eq=False)
class Suspect:
    """A probable label error.

    Attributes:
        sample: The image with its labels; `image` is its path.
        issue: "wrong class", "outlier", "near duplicate", "missing box" or "misplaced box".
        score: The estimated probability that this is an error.
        label: The label that the dataset gives, or "" for a missing box.
        suggested: The likeliest class, for a wrong class or a missing box; the path of the other
            image, for a near duplicate; the likely corners, for a misplaced box; or "".
        box: (4,) the corners in pixels of the dataset's box, or None.
        suggested_box: (4,) the corners in pixels of a missing or misplaced box's object, or None.
        duplicate: For a near duplicate, the other image.
    """

    sample: Sample = field(repr=False)
    split: str
    issue: Issue
    score: float
    label: str = ""
    suggested: str = ""
    box: np.ndarray | None = None
    suggested_box: np.ndarray | None = None
    duplicate: Sample | None = field(default=None, repr=False)

    @property
    def image(self) -> Path:
        return self.sample.path


def write_suspects(path: Path, suspects: list[Suspect]) -> None:
    with open_csv_writer(path) as write:
        write(CSV_HEADING.split(","))
        for suspect in suspects:
            box = suspect.suggested_box if suspect.box is None else suspect.box
            corners = [None] * 4 if box is None else box.astype(float).round(1).tolist()
            texts = str(suspect.image), suspect.issue, suspect.label, suspect.suggested
            write([*texts, round(suspect.score, 5), *corners, suspect.split])
