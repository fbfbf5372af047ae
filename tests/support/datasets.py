"""Builders and summaries for the tests of dataset readers. Images are 100 x 50."""

import json
from pathlib import Path

from support.common import write_file, write_image

BOX = [20, 15, 40, 35]
YOLO_ROW = "0 .3 .5 .2 .4"  # BOX


def write_images(stems):
    for stem in stems.split():
        write_image(f"set/{stem}.png")


def write_json(path, content):
    return write_file(path, json.dumps(content))


def list_splits(dataset):
    """The stems of each split's images, as one text."""
    return {
        split: " ".join(sorted(sample.path.stem for sample in samples))
        for split, samples in dataset.splits.items()
    }


def list_image_labels(dataset):
    """`split:class,class` for each image's stem."""
    return {
        sample.path.stem: f"{split}:"
        + ",".join(sorted(dataset.classes[n] for n in sample.image_labels))
        for split, samples in dataset.splits.items()
        for sample in samples
    }


def list_defects(dataset):
    """The file names in each defect, by the name of its fault."""
    return {
        defect.defect_type.name: [Path(location).name for location in defect.locations]
        for defect in dataset.defects
    }


SIDECARS = ["yolo", "voc", "labelme"]
LISTS = ["csv", "coco", "cvat", "createml", "labelstudio", "keras-yolo3"]


def write_sidecar(layout, stem, number):
    """A label file with one box, of the class `number`."""
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    shapes = [{"label": str(number), "points": [[0, 0], [9, 9]]}]
    name = f"{Path(stem).name}.png"
    suffix, text = {
        "yolo": ("txt", f"{number} .5 .5 .2 .2"),
        "voc": (
            "xml",
            f"<annotation><filename>{name}</filename>"
            f"<object><name>{number}</name>{box}</object></annotation>",
        ),
        "labelme": ("json", json.dumps({"shapes": shapes, "imagePath": name})),
    }[layout]
    write_file(f"set/{stem}.{suffix}", text)


def write_image_list(layout, stem, classes):
    """A file that gives each named image one box, of its class."""
    rows = [(name, str(number)) for name, number in classes.items()]
    box = {"x": 20, "y": 20, "width": 9, "height": 9}
    content = {
        "csv": "image,label,xmin,ymin,xmax,ymax\n" + "".join(f"{n},{c},0,0,9,9\n" for n, c in rows),
        "keras-yolo3": "".join(f"{n} 0,0,9,9,{c}\n" for n, c in rows),
        "cvat": "<annotations>{}</annotations>".format(
            "".join(
                f'<image name="{n}"><box label="{c}" xtl="0" ytl="0" xbr="9" ybr="9"/></image>'
                for n, c in rows
            )
        ),
        "coco": {
            "images": [{"id": c, "file_name": n} for n, c in rows],
            "categories": [{"id": int(c) + 1, "name": c} for _, c in rows],
            "annotations": [
                {"image_id": c, "category_id": int(c) + 1, "bbox": [0, 0, 9, 9]} for _, c in rows
            ],
        },
        "createml": [
            {"image": n, "annotations": [{"label": c, "coordinates": box}]} for n, c in rows
        ],
        "labelstudio": [
            {
                "data": {"image": n},
                "annotations": [{"result": [{"value": box | {"rectanglelabels": [c]}}]}],
            }
            for n, c in rows
        ],
    }[layout]
    suffix = {"csv": "csv", "keras-yolo3": "txt", "cvat": "xml"}.get(layout, "json")
    write_file(f"set/{stem}.{suffix}", content if isinstance(content, str) else json.dumps(content))
