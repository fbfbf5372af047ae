"""The audit's self-contained page, with a picture of each suspect."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolo9000.boxes import clip_boxes, from_centres, get_box_centres, get_box_sizes
from yolo9000.data.images import get_array_size
from yolo9000.data.sample import Sample
from yolo9000.report import html
from yolo9000.report.drawing import make_image_grid
from yolo9000.review.features import read_pixels
from yolo9000.review.suspects import LIKELY_SCORE, Issue, Suspect

MAX_SHOWN = 200  # of each issue
SIDE, CONTEXT = 340, 2.5  # a picture's pixels, and its extent over that of its box
LABELLED_COLOUR, SUGGESTED_COLOUR, OTHER_COLOUR = "red", "lime", "white"
_DESCRIPTIONS = {
    Issue.WRONG_CLASS: "These look more like another class.",
    Issue.OUTLIER: "These are unlike the rest of their class, and fit no other class.",
    Issue.NEAR_DUPLICATE: "These are also in an earlier split, which inflates the metrics.",
    Issue.MISSING_BOX: "The object in green has no box, though others like it have.",
    Issue.MISPLACED_BOX: "The box in red fits its object worse than the one in green.",
}


def build_count_rows(suspects: list[Suspect]) -> list[list[str]]:
    scores = {issue: [s.score for s in suspects if s.issue == issue] for issue in Issue}
    return [["issue", f"score above {LIKELY_SCORE}", "listed"]] + [
        [issue, str(sum(score > LIKELY_SCORE for score in values)), str(len(values))]
        for issue, values in scores.items()
        if values
    ]


def write_audit_page(path: Path, title: str, suspects: list[Suspect], notes: list[str]) -> None:
    notices = [html.render_element("p", note, "notice") for note in notes]
    body = _render_suspects(suspects) if suspects else [html.render_element("p", "No suspects.")]
    html.write_page(path, title, [*notices, *body])


def _render_suspects(suspects: list[Suspect]) -> Iterator[str]:
    yield html.render_table(build_count_rows(suspects))
    yield html.render_element(
        "p",
        "A score estimates the probability of an error. The suggestions are a model's, so check "
        "each one. The dataset's other boxes are drawn in white.",
        "definitions",
    )
    for issue, description in _DESCRIPTIONS.items():
        if members := [suspect for suspect in suspects if suspect.issue == issue]:
            rest = f" The first {MAX_SHOWN} are shown; --csv lists all." * (
                len(members) > MAX_SHOWN
            )
            yield html.render_element("h2", issue.capitalize())
            yield html.render_element("p", description + rest)
            yield html.render_gallery(
                (_draw_suspect(s), _describe_suspect(s)) for s in members[:MAX_SHOWN]
            )


def _describe_suspect(suspect: Suspect) -> str:
    suggestion = "Same as" if suspect.duplicate else "Suggested"
    fields = {"Label": suspect.label, suggestion: suspect.suggested}
    lines = [f"{name}: {value}" for name, value in fields.items() if value]
    return "\n".join([*lines, f"Score: {suspect.score:.2f}", f"{suspect.image} ({suspect.split})"])


def _draw_suspect(suspect: Suspect) -> Image.Image:
    if suspect.duplicate:
        pair = [_draw_region(sample, {}) for sample in (suspect.sample, suspect.duplicate)]
        return make_image_grid(pair, 2, SIDE // 2)
    boxes = {LABELLED_COLOUR: suspect.box, SUGGESTED_COLOUR: suspect.suggested_box}
    return _draw_region(suspect.sample, {c: box for c, box in boxes.items() if box is not None})


def _draw_region(sample: Sample, boxes: dict[str, np.ndarray]) -> Image.Image:
    """The surroundings of these boxes, each drawn in its colour, or else the whole image."""
    window = np.array([0, 0, *sample.size], float)
    if boxes:
        points = np.reshape(list(boxes.values()), (-1, 2))
        bounds = np.concatenate([points.min(axis=0), points.max(axis=0)])
        side = max(CONTEXT * get_box_sizes(bounds).max(), max(sample.size) / 8)
        window = clip_boxes(from_centres(get_box_centres(bounds), np.full(2, side)), sample.size)
    pixels, zoom = read_pixels(sample.image), SIDE / get_box_sizes(window).max()
    source = window * np.tile(get_array_size(pixels), 2) / np.tile(sample.size, 2)
    size = np.maximum(get_box_sizes(window) * zoom, 1).round().astype(int)
    image = Image.fromarray(pixels).resize(tuple(size.tolist()), box=tuple(source.tolist()))
    pen = ImageDraw.Draw(image)
    for colour, box in [*((OTHER_COLOUR, box) for box in sample.boxes), *boxes.items()]:
        corners = (box - np.tile(window[:2], 2)) * zoom
        pen.rectangle(corners.tolist(), outline=colour, width=1 if colour == OTHER_COLOUR else 3)
    return image
