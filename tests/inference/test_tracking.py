"""Ids, counts of objects and pooled labels, on clips with known answers."""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.common import write_file
from support.detectors import (
    BLOOD,
    draw_squares,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
)
from yolo9000 import Detections, Ensemble, InputError
from yolo9000.inference.tracking import Tracker


def generate_frames():
    """A red square that hides for three frames, a green one that comes late, and a false one."""
    for n in range(20):
        red = [] if n in (8, 9, 10) else [(4 + 5 * n, 5)]
        green = [(100 - 4 * n, 40)] * (n >= 6) + [(100, 72)] * (n == 3)
        yield draw_squares(red) | draw_squares(green, colour=1)


@pytest.mark.parametrize("detector", [make_stub_detector(), Ensemble([make_stub_detector()])])
def test_objects_keep_their_ids_and_count_once(detector):
    results = list(detector.stream(generate_frames(), track=True))
    ids = {
        label: [int(n) for r in results for n in r.detections.under(label).track_ids]
        for label in ("=red", "green")
    }
    assert ids == {"=red": [-1] * 2 + [1] * 15, "green": [-1] * 3 + [2] * 12}
    assert [r.objects.total() for r in results] == [0] * 2 + [1] * 6 + [2] * 12
    assert results[-1].objects == {"=red": 1, "green": 1}
    assert sorted(results[-1].detections.to_supervision().tracker_id) == [1, 2]


def make_detection(x=0, subtypes=(0.8, 0.1, 0.1)):
    probabilities = np.array([1, *subtypes, 0])
    node = int(BLOOD.descend(probabilities))
    box, path = np.float32([[x, 0, x + 20, 20]]), BLOOD.get_scored_path(node, probabilities)
    likely = [dict(enumerate(probabilities[:4]))]
    return Detections(box, np.float32([0.9]), [path[-1][0]], [path], np.array([node]), likely)


def run_tracker(frames, numbers=None, descent=(0.5, None)):
    (tracker := Tracker(BLOOD, descent)).start(25)
    results = list(map(tracker.update, frames, numbers or range(len(frames))))
    return results, tracker.count_objects()


@pytest.mark.parametrize("descent", [(0.5, None), None])
def test_track_label_is_stable_across_frames(descent):
    frames = [make_detection(), make_detection(), make_detection(subtypes=(0.3, 0.6, 0.1))] * 4
    assert {frame.labels[0] for frame in frames} == {"monocyte", "basophil"}
    results, counts = run_tracker(frames, descent=descent)
    assert {detections.labels[0] for detections in results} == {"monocyte"}
    assert counts == {"WBC": 1, "monocyte": 1}


def test_track_label_descends_only_with_evidence():
    results, counts = run_tracker([make_detection(subtypes=(0.48, 0.26, 0.26))] * 9)
    assert [detections.labels[0] for detections in results] == ["WBC"] + ["monocyte"] * 8
    fraction = 0.48**1.8 / (0.48**1.8 + 2 * 0.26**1.8)  # nine frames count as 1.8
    assert results[-1].label_scores == pytest.approx([0.9 * fraction])
    assert not counts.undecided
    assert run_tracker([make_detection(subtypes=(0.36, 0.33, 0.31))] * 50)[1].undecided == {
        "WBC": 1
    }


def test_ids_survive_dropped_frames_but_expire_after_timeout():
    numbers = [0, 1, 2, 3, 4, 5, 11, 12, 20, 21]
    results, _ = run_tracker([make_detection(4 * n) for n in numbers], numbers)
    assert [detections.track_ids[0] for detections in results[2:]] == [1] * 8
    assert (
        run_tracker([make_detection()] * 3 + [make_detection()[:0]] * 30 + [make_detection()] * 3)[
            1
        ].total()
        == 2
    )


def test_duplicate_with_two_labels_is_one_track_but_neighbours_are_two():
    boxes = np.float32([[x, 0, x + 20, 20] for x in (0, 5, 50, 55)])  # IoUs of 0.6
    labels = ["WBC", "RBC", "RBC", "RBC"]
    detections = Detections(
        boxes, np.float32([0.9, 0.8, 0.7, 0.6]), labels, [[(x, 1)] for x in labels]
    )
    assert run_tracker([detections] * 3)[1] == {"WBC": 1, "RBC": 2}


def test_detect_command_counts_objects_per_video(monkeypatch, capsys):
    video = cv2.VideoWriter("a.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (128, 96))
    for pixels in generate_frames():
        video.write(pixels[..., ::-1].copy())
    video.release()
    options = "--track", "--csv=c.csv", "--json=f.json", "--table=t.csv", "--crops=crops"
    assert run_detect_command(monkeypatch, make_stub_detector(), "a.avi", "a.avi", *options) == 0
    assert "Total in 2 videos: 2 =red, 2 green" in capsys.readouterr().out
    assert read_csv_rows("c.csv")[1:] == [["a.avi", "", "1", "1", "2"]] * 2
    assert {r["track"] for r in json.loads(Path("f.json").read_text())} == {None, 1, 2}
    assert read_csv_rows("t.csv")[3][:5] == ["a.avi", "2", "0.2", "1", "'=red"]
    assert sorted(path.as_posix() for path in Path("crops").glob("*/*")) == [
        "crops/=red/a_id1-2.jpg", "crops/=red/a_id1.jpg",
        "crops/green/a_id2-2.jpg", "crops/green/a_id2.jpg",
    ]  # fmt: skip


@pytest.mark.parametrize("source", ["frames", "frames/*.png", "expanded by a shell"])
@pytest.mark.parametrize("name_of", ["f{}".format, "cam1.{}".format, lambda n: f"{n / 4}"])
def test_frames_are_tracked_in_natural_order(name_of, source, monkeypatch):
    paths = [str(Path("frames", f"{name_of(number)}.png")) for number in range(12)]
    for path, pixels in zip(paths, generate_frames(), strict=False):
        Image.fromarray(pixels).save(write_file(path, ""))
    sources = sorted(paths) if "shell" in source else [source]
    assert (
        run_detect_command(
            monkeypatch, make_stub_detector(), *sources, "--track", "--table=t.csv", "--csv=c.csv"
        )
        == 0
    )
    assert list(dict.fromkeys(row[0] for row in read_csv_rows("t.csv")[1:])) == paths
    assert read_csv_rows("c.csv")[1:] == [["frames", "", "1", "1", "2"]]


def test_missing_tracker_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "edgefirst.tracker", None)
    with pytest.raises(InputError, match=r"yolo9000\[track\]"):
        make_stub_detector().stream([], track=True)
