"""Self-contained HTML pages: the report of a run or an evaluation, and the elements of any page.

Images are embedded in the page, and all text is escaped here.
"""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from yolo9000.files import PathLike, open_for_writing
from yolo9000.report import plots
from yolo9000.report.misclassified import get_misclassified_path, write_misclassified
from yolo9000.report.tables import build_summaries
from yolo9000.scoring.results import ClassifierEvaluation, Evaluation

REPORT = "report.html"
MISCLASSIFIED = get_misclassified_path(Path(REPORT)).name
_TREE_CAPTION = (
    "A ground-truth box also counts for the ancestors of its label. So a high AP for an ancestor, "
    "with low APs below it, means that the objects are detected but their subtypes are confused. "
    "A class is not evaluated if the dataset does not label all of its descendants."
)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c2430; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dae1 }
img { max-width: 100% }
figure { margin: 1rem 0 }
figcaption { color: #566070; font-size: .9rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e3e6ea }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap }
summary { cursor: pointer }
.headline { font-size: 1.2rem }
.notice { padding: .7rem 1rem; background: #fff4d6; border-left: 4px solid #d99a00 }
.definitions { color: #566070; font-size: .9rem }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr));
           gap: 0 1rem }
.gallery img { width: 100%; height: 14rem; object-fit: contain; background: #f1f3f5 }
.gallery figcaption { white-space: pre-line }
.scrolling { overflow-x: auto; overflow-wrap: normal }
"""


class Section(NamedTuple):
    """A heading, a PIL image or a Matplotlib figure, and its caption."""

    heading: str
    figure: Any
    caption: str


def write_report(
    path: PathLike,
    title: str,
    evaluation: Evaluation | ClassifierEvaluation,
    facts: Sequence[str] = (),
    sections: Sequence[Section] = (),
    notices: Sequence[str] = (),
) -> None:
    """Write an evaluation's metrics, plots, worst images and class tree as one HTML file.

    Beside `NAME.html`, it writes `NAME-misclassified.csv`, with every image that has a mistake.

    Args:
        facts: Lines for the list of details at the end of the page.
        sections: Further figures, which follow the evaluation.
        notices: Warnings, which stand out at the top of the page.
    """
    parts = [render_element("p", notice, "notice") for notice in notices]
    parts += _render_metrics(evaluation)
    write_misclassified(csv_path := get_misclassified_path(Path(path)), evaluation)
    parts.append(render_element("p", f"Every image with a mistake is listed in {csv_path.name}."))
    for section in sections:
        parts += [
            render_element("h2", section.heading),
            render_figure(section.figure, section.caption),
        ]
    if facts:
        parts += [render_element("h2", "Details"), _render_bullets(facts)]
    write_page(Path(path), title, parts)


def _render_metrics(evaluation: Evaluation | ClassifierEvaluation) -> Iterator[str]:
    for summary in build_summaries(evaluation):
        yield render_element("h2", summary.title)
        yield render_element("p", summary.headline, "headline")
        yield render_table(summary.rows)
        yield _render_bullets(summary.definitions, "definitions")
        yield _render_bullets(summary.lines)
        if isinstance(summary.evaluation, Evaluation):
            yield from _render_box_figures(summary.evaluation)
        elif summary.evaluation.confusion:
            yield render_element("h2", "Confusion of image-level labels")
            yield render_figure(*plots.plot_label_confusion(summary.evaluation))


def _render_box_figures(evaluation: Evaluation) -> Iterator[str]:
    yield render_element("h2", "Confidence threshold")
    yield render_figure(*plots.plot_threshold_curves(evaluation))
    yield render_element("h2", "Confusion of boxes")
    yield render_figure(*plots.plot_box_confusion(evaluation))
    if images := [
        render_figure(*image_and_caption)
        for image_and_caption in plots.draw_worst_images(evaluation)
    ]:
        yield render_element("h2", "The worst images")
        yield render_element("p", plots.WORST_IMAGES_LEGEND)
        yield from images
    yield render_element("h2", "Precision and recall")
    yield render_figure(*plots.plot_precision_curves(evaluation))
    if evaluation.tree:
        yield render_element("h2", "The tree")
        yield render_table(_build_tree_rows(evaluation))
        yield render_element("p", _TREE_CAPTION, "definitions")


def _build_tree_rows(evaluation: Evaluation) -> list[list[str]]:
    """The evaluated nodes and their ancestors, each indented below its parent."""
    tree, names = evaluation.matcher.tree, evaluation.names
    results = {
        tree.index(names[n]): class_ap for n, class_ap in evaluation.matches.per_class.items()
    }
    rows = [["class", "boxes", "AP50", "AP50-95"]]
    for node in sorted(tree.add_ancestors(results), key=tree.get_root_path):
        cells = ["", "not evaluated", ""]
        if result := results.get(node):
            cells = [str(result.boxes), f"{result.ap50:.3f}", f"{result.ap50_95:.3f}"]
        rows.append(["      " * (tree.depths[node] - 1) + tree.labels[node], *cells])
    return rows


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    start = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        render_element("title", title),
        f"<style>{_STYLE}</style>",
        render_element("h1", title),
    ]
    with open_for_writing(path) as file:
        file.write("\n".join([*start, *parts]))


def render_element(tag: str, text: str, css_class: str = "") -> str:
    return f"{_start_tag(tag, css_class)}{escape(text)}</{tag}>"


def render_collapsed_list(summary: str, lines: Iterable[str]) -> str:
    return f"<details>{render_element('summary', summary)}{_render_bullets(lines)}</details>"


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the headings."""
    lines = (
        f"<tr>{''.join(render_element('td' if number else 'th', cell) for cell in row)}</tr>"
        for number, row in enumerate(rows)
    )
    return f"{_start_tag('div', 'scrolling')}<table>{''.join(lines)}</table></div>"


def render_figure(source: Any, caption: str) -> str:
    """A PIL image or a Matplotlib figure, embedded in the page."""
    content = io.BytesIO()
    if isinstance(source, Image.Image):
        source.save(content, kind := "jpeg", quality=85)
    else:
        source.savefig(content, format=(kind := "png"), dpi=100)
    data = base64.b64encode(content.getvalue()).decode()
    image = f'<img alt="{escape(caption)}" src="data:image/{kind};base64,{data}">'
    return f"<figure>{image}{render_element('figcaption', caption)}</figure>"


def render_gallery(figures: Iterable[tuple[Image.Image, str]]) -> str:
    """Images with their captions, side by side."""
    return f"{_start_tag('div', 'gallery')}{''.join(starmap(render_figure, figures))}</div>"


def _render_bullets(lines: Iterable[str], css_class: str = "") -> str:
    return (
        f"{_start_tag('ul', css_class)}{''.join(render_element('li', line) for line in lines)}</ul>"
    )


def _start_tag(tag: str, css_class: str) -> str:
    return f'<{tag} class="{css_class}">' if css_class else f"<{tag}>"
