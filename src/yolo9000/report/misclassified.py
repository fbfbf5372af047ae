"""The CSV file beside a report, which names every image that has a mistake."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from yolo9000.csv_files import open_csv_writer
from yolo9000.scoring.results import ClassifierEvaluation, Evaluation

HEADING = "image,outcome,label,predicted,count"


def get_misclassified_path(report_path: Path) -> Path:
    return report_path.with_name(f"{report_path.stem}-misclassified.csv")


def write_misclassified(path: Path, evaluation: Evaluation | ClassifierEvaluation) -> None:
    with open_csv_writer(path) as write:
        write(HEADING.split(","))
        for row in _list_rows(evaluation):
            write(row)


def _list_rows(evaluation: Evaluation | ClassifierEvaluation) -> Iterator[Sequence[object]]:
    if isinstance(evaluation, ClassifierEvaluation):
        yield from ((*mistake, 1) for mistake in evaluation.misclassified)
        return
    matches, paths = evaluation.at_threshold.matches, evaluation.samples.images.paths
    counts = Counter[tuple[int, str, str, str]]()
    for name, label in evaluation.labels.items():
        rows, images = matches.detection_rows[label], matches.detections.image_indices
        is_correct = matches.true_positive[rows]
        missed = Counter(matches.positives.image_indices[matches.positive_rows[label]].tolist())
        missed -= Counter(images[rows[is_correct]].tolist())
        counts.update((index, "missed", name, "") for index in missed.elements())
        counts.update((n, "false positive", "", name) for n in images[rows[~is_correct]].tolist())
    yield from ((paths[index], *rest, count) for (index, *rest), count in sorted(counts.items()))
    if evaluation.image_labels:
        yield from _list_rows(evaluation.image_labels)
