"""Writing what a Label Studio project needs: its tasks, its labelling config, and the steps."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from yolo9000.data.formats.layout import OutputImage, group_by_split, write_lines, write_xml
from yolo9000.files import write_json

LOCAL_FILES = "/data/local-files/?d="
_CONFIG_FILE = "labelling-config.xml"
_STEPS = f"""\
# Opening this directory in Label Studio

1. In this directory, start Label Studio so that it can serve the images:

       LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true \\
       LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT="$PWD" \\
       label-studio start --internal-host 127.0.0.1

   On Windows, set those two variables first, the second to the full path of this directory.
2. Create a project. Under Labeling Setup, choose Custom template and paste `{_CONFIG_FILE}`.
   Add a `<Label>` line for any class that it lacks.
3. Under Settings > Cloud Storage, add a source storage of the type Local Files, with the full
   path of `images`. Save it, but do not sync it, which would add every image a second time.
4. Import the `.json` files of this directory.
5. Correct and submit each task. Export the project as JSON, and put that file in this directory.

`yolo9000 train --data` on this directory then reads only the submitted tasks."""


def write_project(
    directory: Path, images: Sequence[OutputImage], classes: Sequence[str], _: object
) -> None:
    for split, members in group_by_split(images).items():
        write_json(directory / f"{split}.json", list(map(_build_task, members)), indent=None)
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    control = ElementTree.SubElement(
        view, "RectangleLabels", name="label", toName="image", strokeWidth="3"
    )
    for name in classes:
        ElementTree.SubElement(control, "Label", value=name)
    write_xml(directory / _CONFIG_FILE, view)
    write_lines(directory / "README.md", [_STEPS])


def _build_task(image: OutputImage) -> dict[str, Any]:
    """A prediction's own score is that of its least confident box, by which tasks can be sorted."""
    task, results = {"data": {"image": LOCAL_FILES + quote(image.path)}}, _build_results(image)
    if (scores := image.scores) is None:
        return task | {"annotations": [{"result": list(results)}]}
    scored = [result | {"score": score} for result, score in zip(results, scores, strict=True)]
    prediction = {"model_version": "yolo9000", "score": min(scores, default=0), "result": scored}
    return task | {"predictions": [prediction]}


def _build_results(image: OutputImage) -> Iterator[dict[str, Any]]:
    width, height = image.size
    for number, (label, (x0, y0, x1, y1)) in enumerate(image.iterate_objects()):
        value = {"x": x0 / width, "y": y0 / height}
        value |= {"width": (x1 - x0) / width, "height": (y1 - y0) / height}
        percents = {key: 100 * fraction for key, fraction in value.items()}
        yield {
            "id": str(number),
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "value": percents | {"rotation": 0, "rectanglelabels": [label]},
        }
