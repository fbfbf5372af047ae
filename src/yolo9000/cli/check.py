"""Count a dataset's images and boxes, and list what is wrong with it."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.cli.arguments import add_read_arguments, parse_output_path
from yolo9000.errors import InputError
from yolo9000.files import make_directory, make_unique_directory, write_json
from yolo9000.output_paths import OutputFileType, build_json_prefix_pattern, check_destinations

if TYPE_CHECKING:
    from yolo9000.data.checking import Findings
    from yolo9000.report.dataset_report import PlannedModel

NEEDS_BACKEND = False
_DEFAULT_OUT = Path("runs", "check")
_PAGE = "check.html"
_JSON_KIND = OutputFileType(
    "result of `check --json`", build_json_prefix_pattern("name", "ok", "images", "boxes")
)
_PAGE_KIND = OutputFileType(
    "page of `check`",
    rb"<!doctype html>.*\s+<meta .*\s+<title>.*: \d+ images, \d+ boxes, \d+ classes</title>",
    "Choose another --out",
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SET", help="a dataset with boxes, or with image-level labels")
    add("--tree", metavar="NAME_OR_FILE", help="also report labels that are not in this tree")
    add(
        "--json",
        type=parse_output_path,
        metavar="FILE",
        help="write the findings as JSON; the page of plots is then written only with --out",
    )
    add(
        "--out",
        type=parse_output_path,
        metavar="DIR",
        help=f"the directory for the page of plots (default: {_DEFAULT_OUT})",
    )
    add_read_arguments(parser)


def run(
    source: str,
    tree: str | None = None,
    json: Path | None = None,
    out: Path | None = None,
    **reading: Any,
) -> None:
    from yolo9000.data.dataset import Dataset
    from yolo9000.report.dataset_report import print_findings, write_findings
    from yolo9000.report.tables import create_console
    from yolo9000.wordtree import WordTree

    check_destinations(
        [(json, _JSON_KIND), (out and out / _PAGE, _PAGE_KIND)],
        directories=[] if out or json else [_DEFAULT_OUT.parent],
        inputs=[source, tree],
    )
    hierarchy = WordTree.load(tree) if tree else None
    dataset = Dataset.load_any(source, strict=False, **reading)
    findings = dataset.check(hierarchy)
    model = _build_default_plan(findings)
    print_findings(create_console(), findings, model)
    if json:
        write_json(json, findings.to_json())
    if out or not json:
        page = (make_directory(out) if out else make_unique_directory(_DEFAULT_OUT)) / _PAGE
        write_findings(findings, model, page)
        print(f"Plots, sample images and the affected files: {page}")
    for defect in filter(lambda defect: defect.blocking, findings.defects):
        raise InputError(f"{dataset.name} must be fixed before training. {defect.locations[0]}")


def _build_default_plan(findings: "Findings") -> "PlannedModel | None":
    """None if the training split has no labels. It downloads nothing."""
    from yolo9000.data.sample import Samples
    from yolo9000.report.dataset_report import PlannedModel
    from yolo9000.training.datasets import TrainingData
    from yolo9000.training.model_selection import choose_model
    from yolo9000.training.plan import make_plan
    from yolo9000.training.progress import describe_model
    from yolo9000.training.settings import Settings
    from yolo9000.wordtree import WordTree

    samples, empty = findings.splits.get("train"), Samples.from_samples()
    if not (samples and samples.find_used_labels()):
        return None
    sources = ([samples], []) if len(samples.boxes) else ([], [samples])
    tree = WordTree.flat(list(map(str, range(len(findings.classes)))))
    data = TrainingData(findings.name, tree, *sources, samples[:1], empty, (), [])
    settings = Settings()
    choice = choose_model(settings.network, settings.learning.recipe, settings.length, data)
    plan = make_plan(settings.replace_options(model=choice.model), data)
    return PlannedModel(plan.spec, describe_model(plan, choice.reason))
