"""AP and the other metrics, on cases with known answers and against the reference tools."""

import contextlib
import io
import json
from dataclasses import replace
from pathlib import Path

import hotcoco
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support.common import make_random_boxes, write_file, write_image
from yolo9000 import Dataset, InputError, WordTree, score_detections
from yolo9000.cli import main
from yolo9000.data.sample import Sample, Samples
from yolo9000.scoring.evaluator import Evaluator
from yolo9000.scoring.protocols import DetectionTable

BLOOD = WordTree.load("blood")
A, B, C, NOWHERE = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [70, 70, 80, 80]


def evaluate(*images, protocol="voc", difficult=None):
    """Each image is its ground truth and detections, as (label, box). Confidences keep falling."""
    samples, rows = [], []
    for image, (ground_truth, detections) in enumerate(images):
        labels = np.array([BLOOD.index(name) for name, _ in ground_truth], int)
        boxes = np.reshape([box for _, box in ground_truth], (-1, 4))
        flags = np.array(difficult or [False] * len(ground_truth))
        samples.append(Sample(Path(), (99, 99), boxes, labels, flags))
        rows += [(image, box, BLOOD.index(name)) for name, box in detections]
    evaluator = Evaluator.from_samples(Samples.from_samples(samples), "test", BLOOD, None, protocol)
    image_indices, boxes, nodes = map(np.array, zip(*rows, strict=True))
    table = DetectionTable(image_indices, boxes, nodes, 0.955 - np.arange(len(rows)) / 10)
    return evaluator.evaluate(table[np.isin(nodes, evaluator.nodes)], 0.5)


def compute_class_aps(ground_truth, detections, difficult=None, protocol="voc"):
    result = evaluate((ground_truth, detections), protocol=protocol, difficult=difficult)
    return {name: class_ap.ap50 for name, class_ap in result.per_class.items()}


@pytest.mark.parametrize(
    ("protocol", "ap"),
    [
        ("voc", (1 + 0.6 + 0.6) / 4),
        ("voc07", (3 * 1 + 5 * 0.6) / 11),
        ("coco", (26 * 1 + 50 * 0.6) / 101),
    ],
)
def test_ap_is_the_area_under_the_interpolated_precision(protocol, ap):
    ground_truth = [("RBC", box) for box in (A, B, C, [0, 50, 9, 59])]
    detections = [("RBC", box) for box in (A, NOWHERE, NOWHERE, B, C, NOWHERE)]
    assert compute_class_aps(ground_truth, detections, protocol=protocol) == {
        "RBC": pytest.approx(ap)
    }


@pytest.mark.parametrize("protocol", ["voc", "voc07", "coco", "openimages"])
def test_map50_95_counts_the_thresholds_that_a_box_reaches(protocol):
    ground_truth = [("RBC", [0, 0, 50, 50]), ("WBC", [0, 0, 50, 50])]
    detections = [("RBC", [0, 0, 50, 36]), ("WBC", [0, 0, 50, 50])]  # IoU 0.72 and 1
    result = evaluate((ground_truth, detections), protocol=protocol)
    assert result.per_class["RBC"].ap50_95 == pytest.approx(0.5)
    assert result.per_class["WBC"].ap50_95 == pytest.approx(1)
    assert result.to_json()["per_class_50_95"]["RBC"] == pytest.approx(0.5)
    assert result.fitness == pytest.approx((result.map50 + result.map50_95) / 2)


def test_second_detection_of_an_object_is_a_false_positive():
    aps = compute_class_aps([("RBC", A), ("RBC", B)], [("RBC", A), ("RBC", A), ("RBC", B)])
    assert aps == pytest.approx({"RBC": (1 + 2 / 3) / 2})


def test_detection_can_match_only_the_box_that_it_overlaps_most():
    assert compute_class_aps([("RBC", A), ("RBC", [1, 0, 11, 10])], [("RBC", A), ("RBC", A)]) == {
        "RBC": 0.5
    }


def test_difficult_boxes_and_their_detections_are_ignored():
    assert compute_class_aps([("RBC", A), ("RBC", B)], [("RBC", A), ("RBC", B)], [True, False]) == {
        "RBC": 1
    }


def test_missed_class_has_zero_ap_and_an_absent_one_is_left_out():
    assert compute_class_aps([("RBC", A)], [("WBC", NOWHERE)]) == {"RBC": 0}


def test_labels_at_mixed_depths_are_evaluated():
    ground_truth = [("WBC", A), ("monocyte", B), ("RBC", C)]
    detections = [("monocyte", A), ("monocyte", C), ("monocyte", B), ("WBC", B), ("WBC", A)]
    assert compute_class_aps(ground_truth, detections) == {"WBC": 1, "monocyte": 0.5, "RBC": 0}


def test_metrics_at_best_threshold_match_known_values():
    result = evaluate(
        ([("RBC", A), ("RBC", B), ("WBC", C)], [("RBC", A), ("WBC", B), ("WBC", C)]),
        ([("RBC", A)], [("RBC", A), ("RBC", NOWHERE)]),
    )
    assert 0.555 < result.best_score < 0.655  # just above the last detection, a false positive
    point = result.at_threshold
    assert list(point.per_class) == ["RBC", "WBC"]
    assert vars(point.per_class["RBC"]) == pytest.approx(
        {"precision": 1, "recall": 2 / 3, "count_error": 0.5, "count_bias": -0.5}
        | {"detections": 2, "score": result.best_score}
    )
    assert point.confusion.tolist() == [[2, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert point.mistakes.tolist() == [2, 0]
    assert replace(result, score=0.9).at_threshold.confusion[:, -1].tolist() == [2, 1, 0]


def test_interval_is_that_of_a_binomial_when_each_image_is_detected_or_missed():
    images = [([("RBC", A)], [("RBC", A)] * (number % 2)) for number in range(400)]
    assert evaluate(*images).interval == pytest.approx((0.451, 0.549), abs=0.012)


def run_pycocotools(gt, results):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(gt)
        coco.dataset.setdefault("info", {})
        oracle = COCOeval(coco, coco.loadRes(results), "bbox")
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
    return oracle.stats


def assert_equals_pycocotools(gt, results):
    expected = run_pycocotools(gt, json.loads(Path(results).read_text()))
    assert main(["evaluate", str(results), f"--data={gt}", "--protocol=coco", "--json=s.json"]) == 0
    scores = json.loads(Path("s.json").read_text())
    np.testing.assert_allclose(list(scores["coco"].values()), expected, atol=1e-6, rtol=0)
    assert scores["map50"] == pytest.approx(expected[1], abs=1e-6)
    assert scores["map50_95"] == pytest.approx(expected[0], abs=1e-6)


def test_coco_metrics_match_reference_results(real_data):
    directory = real_data / "voc100" / "test_coco_eval"
    gt = directory / "gts" / "sampled_gts_bbox_area.json"
    assert_equals_pycocotools(gt, directory / "cocoapi_results.json")


def test_coco_metrics_match_pycocotools_on_crowds_ties_and_excess_detections(real_data):
    gt, rng = real_data / "coco50/annotations/instances_val2017.json", np.random.default_rng(0)
    results = []
    for annotation in json.loads(gt.read_text())["annotations"]:
        x, y, w, h = annotation["bbox"]
        for _ in range(130 if annotation["iscrowd"] else 3):
            shrink = rng.uniform(0.1, 0.5) if annotation["iscrowd"] else 1
            box = np.abs([x, y, w * shrink, h * shrink] + rng.normal(0, 0.1, 4) * [w, h, w, h])
            ids = {key: annotation[key] for key in ("image_id", "category_id")}
            results.append(ids | {"bbox": box.tolist(), "score": round(rng.random(), 2)})
    assert_equals_pycocotools(gt, write_file("found.json", json.dumps(results)))


def open_images(boxes, checks, detections):
    """Boxes are (image, label, corners, is a group), in images of 100 x 100."""
    names = {"Animal": "/m/a", "Pet": "/m/p", "Dog": "/m/d", "Cat": "/m/c"}
    dog = {"LabelName": "/m/d"}
    kinds = [
        {"LabelName": "/m/a", "Subcategory": [dog, {"LabelName": "/m/c"}]},
        {"LabelName": "/m/p", "Subcategory": [dog]},
    ]
    write_file("oi/hierarchy.json", json.dumps({"LabelName": "/m/0", "Subcategory": kinds}))
    write_file("oi/class-descriptions.csv", "".join(f"{v},{k}\n" for k, v in names.items()))
    rows = [
        f"{i},{names[label]},{b[0] / 100},{b[2] / 100},{b[1] / 100},{b[3] / 100},{int(group)}\n"
        for i, label, b, group in boxes
    ]
    write_file(
        "oi/test-bbox.csv", "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n" + "".join(rows)
    )
    rows = [f"{i},verification,{names[label]},{present}\n" for i, label, present in checks]
    write_file("oi/test-imagelabels.csv", "ImageID,Source,LabelName,Confidence\n" + "".join(rows))
    for image in {row[0] for row in (*boxes, *checks)}:
        write_image(f"oi/test/{image}.jpg", (100, 100))
    records = [
        {"image": f"{i}.jpg", "label": label, "box": list(box), "score": 1 - n / 1e4}
        for n, (i, label, box) in enumerate(detections)
    ]
    result = score_detections(
        write_file("found.json", json.dumps(records)), "oi", protocol="openimages"
    )
    return {name: class_ap.ap50 for name, class_ap in result.per_class.items()}


def test_open_images_protocol_uses_hierarchy_and_skips_unverified_classes():
    evaluation = open_images(
        [("00", "Dog", A, False), ("01", "Cat", A, False)],
        [("02", "Animal", 0)],
        [
            ("01", "Dog", B),  # not verified there: ignored
            ("00", "Dog", A),
            ("02", "Cat", A),  # no animal is there: false
            ("01", "Cat", A),
            ("00", "Pet", A),  # the dog's second parent
            ("01", "Animal", A),  # the dog is never called an animal
        ],
    )
    assert evaluation == {"Dog": 1, "Cat": 0.5, "Pet": 1, "Animal": 0.5}


@pytest.mark.filterwarnings("ignore:hotcoco")  # it lacks only the rule for unverified classes
def test_open_images_groups_match_another_implementation():
    rng = np.random.default_rng(0)
    ground_truth = [
        (n % 20, box, n % 3 == 0) for n, box in enumerate(make_random_boxes(rng, 60).round(1))
    ]
    detections = [(n % 20, box) for n, box in enumerate(make_random_boxes(rng, 600))]
    detections[::9] = [(i, box + rng.uniform(0, 2)) for i, box, _ in (ground_truth * 2)[:67]]

    def to_xywh(box):
        return [*box[:2], *box[2:] - box[:2]]

    annotations = [
        {"id": n + 1, "image_id": i + 1, "category_id": 1, "bbox": to_xywh(box), "area": 1}
        | {"iscrowd": 0, "is_group_of": group}
        for n, (i, box, group) in enumerate(ground_truth)
    ]
    images, categories = [{"id": n + 1} for n in range(20)], [{"id": 1, "name": "Cat"}]
    coco = hotcoco.COCO({"images": images, "categories": categories, "annotations": annotations})
    rows = np.array(
        [[i + 1, *to_xywh(box), 1 - n / 1e4, 1] for n, (i, box) in enumerate(detections)]
    )
    oracle = hotcoco.COCOeval(coco, coco.load_res(rows), "bbox", oid_style=True)
    oracle.run()
    evaluation = open_images(
        [(i, "Cat", box, group) for i, box, group in ground_truth],
        [],
        [(i, "Cat", b) for i, b in detections],
    )
    assert 0.1 < evaluation["Cat"] == pytest.approx(oracle.stats[0], abs=1e-6)


def test_detections_of_other_images_are_rejected():
    dataset = Dataset.from_images([write_image("a.png")], [[A]], [["cat"]])
    write_file("found.json", json.dumps([{"image": "b.png", "label": "cat", "box": A, "score": 1}]))
    with pytest.raises(InputError, match=r"None of the images .*b\.png"):
        score_detections("found.json", dataset)


@pytest.mark.parametrize("protocol", ["voc", "voc07", "coco"])
def test_detections_anywhere_inside_a_crowd_do_not_count(protocol):
    gt = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": box, "iscrowd": crowd}
            for box, crowd in (([0, 0, 60, 60], 1), ([20, 0, 10, 10], 0))
        ],
    }
    boxes = [A, [50, 50, 60, 60], NOWHERE, B]  # two in the crowd, a false positive, and the object
    records = [
        {"image": "a.png", "label": "cat", "box": box, "score": 1 - n / 10}
        for n, box in enumerate(boxes)
    ]
    paths = write_file("found.json", json.dumps(records)), write_file("set/gt.json", json.dumps(gt))
    assert score_detections(*paths, protocol=protocol).map50 == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(3))
def test_coco_metrics_match_pycocotools_on_equal_overlaps_and_area_limits(seed):
    rng = np.random.default_rng(seed)

    def draw(count):
        boxes = np.hstack([rng.integers(0, 4, (count, 2)), rng.integers(1, 8, (count, 2))]) * 16
        ids = rng.integers(1, 4, (count, 2)).tolist()
        return [
            {"image_id": image, "category_id": label, "bbox": box}
            for (image, label), box in zip(ids, boxes.tolist(), strict=True)
        ]

    gt = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in (1, 2, 3)],
        "categories": [{"id": n, "name": str(n)} for n in (1, 2, 3)],
        "annotations": [
            annotation
            | {
                "id": n + 1,
                "area": annotation["bbox"][2] * annotation["bbox"][3],
                "iscrowd": n % 9 == 0,
            }
            for n, annotation in enumerate(draw(150))
        ],
    }
    records = [record | {"score": round(rng.random(), 1)} for record in draw(950)]
    paths = write_file("set/gt.json", json.dumps(gt)), write_file("found.json", json.dumps(records))
    assert_equals_pycocotools(*paths)
