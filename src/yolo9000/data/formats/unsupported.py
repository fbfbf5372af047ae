"""Naming the label files that no reader takes, so that an error says what they are."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo9000.data.formats.layout import is_json_with, peek_lines, read_head_and_tail, read_json
from yolo9000.errors import InputError
from yolo9000.files import read_text

_EXAMINED_FILES = 50
TEXT_LABEL_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".odgt", ".xml", ".csv", ".tsv")
LABEL_FORMATS = {
    ".parquet": "a Parquet table",
    ".arrow": "an Arrow table",
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record"), "TensorFlow's TFRecord"),
    ".mat": "a MATLAB file",
    **dict.fromkeys((".h5", ".hdf5"), "an HDF5 file"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet, which can be saved as CSV"),
    ".geojson": "GeoJSON",
    ".shp": "a shapefile",
}
_ARCHIVES = dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), "an archive to unpack")
IMAGE_FORMATS = {
    **dict.fromkeys((".dcm", ".dicom"), "a DICOM image"),
    **dict.fromkeys((".svs", ".ndpi", ".czi", ".nd2"), "a microscope's own image format"),
    **dict.fromkeys((".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf"), "a camera's raw image"),
    **dict.fromkeys((".ppm", ".pgm"), "a Netpbm image"),
    ".jxl": "a JPEG XL image",
    ".psd": "a Photoshop image",
}
BINARY_FORMATS = LABEL_FORMATS | _ARCHIVES | IMAGE_FORMATS
# The keys by which each tool's JSON is known.
_JSON_KEYS = {
    "Supervisely's JSON": ["classTitle"],
    "Labelbox's JSON": ["data_row|Labeled Data|DataRow ID"],
    "Datumaro's JSON": ["items", "categories"],
    "V7 Darwin's JSON": ["schema_ref"],
    "SuperAnnotate's JSON": ["instances", "metadata"],
    "a SageMaker Ground Truth manifest": ["source-ref"],
    "Vertex AI's JSON Lines": ["imageGcsUri"],
    "VoTT's JSON": ["asset", "regions"],
    "the Scalabel JSON of BDD100K": ["box2d"],
    "Cityscapes' JSON": ["imgHeight", "objects"],
    "CrowdHuman's ODGT": ["gtboxes"],
    "FiftyOne's JSON": ["_cls|sample_collection_name"],
    "MegaDetector's results": ["detection_categories"],
    "a VIA 3 project": ["vid_list"],
    "GeoJSON": ["features", "geometry"],
    "COCO detection results, without the images and categories": ["image_id", "bbox", "score"],
}
_TEXT_PATTERNS = {
    "dlib's imglab XML": r"<dataset[\s>][\s\S]*<box ",
    "WIDER FACE's list": r"\A\S+\.jpg\n\d+\n(\d+ ){9}\d",
    "the tracks of a video, as in MOT and VisDrone-VID": r"\A(-?[\d.]+, ?){8,9}-?[\d.]+\n",
    "the tracks of a video, as in KITTI's tracking set": r"\A\d+ -?\d+ [A-Za-z_]+( \S+){14}",
    "Google AutoML's CSV": r"\A\w*,gs://",
}


def detect_format(path: Path) -> str | None:
    """What a file is, if it is in a known format that is not supported."""
    if name := BINARY_FORMATS.get(path.suffix.lower()):
        return name
    text = read_head_and_tail(path)
    names = [name for name, keys in _JSON_KEYS.items() if is_json_with(path, ("{", "["), *keys)]
    names += [name for name, pattern in _TEXT_PATTERNS.items() if re.search(pattern, text)]
    return next(iter(names), None)


def describe_files(paths: Sequence[Path]) -> str:
    """`describe_file` for three examples, preferring those whose format is known."""
    examples: dict[tuple[str, str], Path] = {}
    for path in paths:
        examples.setdefault((path.parent.name, path.suffix), path)
    examined = list(examples.values())[:_EXAMINED_FILES]
    examined.sort(key=lambda path: not detect_format(path))
    return "; ".join(dict.fromkeys(map(describe_file, examined[:3])))


def describe_file(path: Path) -> str:
    """A clause that says why a file was not read."""
    if name := detect_format(path):
        return f"{path.name} is not supported: it is {name}"
    if not (lines := peek_lines(path)):
        return f"{path.name}: empty, damaged or incomplete"
    try:
        read_json(path, Any, "") if path.suffix.lower() == ".json" else read_text(path)
    except InputError as error:
        return str(error).rstrip(". ")
    start = f", and starts with {lines[0][:60]!r}" if path.suffix.lower() != ".json" else ""
    return f"{path.name} is in an unknown layout{start}"
