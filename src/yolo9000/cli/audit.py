"""Find probable label errors in a dataset, with no training run."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from yolo9000.cli.arguments import add_read_arguments, parse_output_path
from yolo9000.files import make_directory, make_unique_directory
from yolo9000.output_paths import OutputFileType, check_destinations

_DEFAULT_OUT = Path("runs", "audit")
_PAGE, _CSV = "audit.html", "audit.csv"
_CSV_KIND = OutputFileType(
    "result of `audit --csv`", rb"\xef\xbb\xbfimage,issue,label,suggested,", is_checksummed=True
)
_PAGE_KIND = OutputFileType(
    "page of `audit`", rb"<!doctype html>.*\s+<meta .*\s+<title>Audit of ", "Choose another --out"
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SET", help="a dataset with boxes, or with image-level labels")
    add(
        "--tree",
        metavar="NAME_OR_FILE",
        help="the class hierarchy, in which a coarser label is no error (default: the dataset's)",
    )
    add(
        "--csv",
        type=parse_output_path,
        metavar="FILE",
        help=f"write a row for each suspect here (default: {_CSV} beside the page)",
    )
    add(
        "--out",
        type=parse_output_path,
        metavar="DIR",
        help=f"the directory for the page of suspects (default: {_DEFAULT_OUT})",
    )
    add_read_arguments(parser)


def run(source: str, csv: Path | None = None, out: Path | None = None, **options: Any) -> None:
    from yolo9000.report.tables import create_console, print_table
    from yolo9000.review.label_audit import audit
    from yolo9000.review.page import build_count_rows

    check_destinations(
        [(csv or (out and out / _CSV), _CSV_KIND), (out and out / _PAGE, _PAGE_KIND)],
        directories=[] if out else [_DEFAULT_OUT.parent],
        inputs=[source, options.get("tree")],
    )
    result, console = audit(source, **options), create_console()
    out = make_directory(out) if out else make_unique_directory(_DEFAULT_OUT)
    result.write_csv(csv := csv or out / _CSV)
    result.write_page(out / _PAGE)
    for line in (result.title, *(f"Note: {note}" for note in result.notes)):
        console.print(line)
    if result.suspects:
        print_table(console, build_count_rows(result.suspects))
    print(f"{len(result.suspects)} suspects are listed in {csv}, and shown in {out / _PAGE}")
