"""Tracking on a clip with known answers, and the cost of tracking, drawing, crops and live video.

`python benchmarks/video.py [PART ...]`, of `accuracy`, `cost`, `results` and `live`.
"""

import io
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import cv2
import numpy as np

import yolo9000
from common import Targets, get_data_directory, make_work_directory
from yolo9000.boxes import clip_boxes, compute_box_areas, iou
from yolo9000.cli import main
from yolo9000.data.images import read_image

PHOTOS, FASTEST = (
    get_data_directory() / "darknet",
    get_data_directory() / "weights/yolo-fastest-1.1.weights",
)
TINY = (
    Path(__file__).parents[1] / "tests/format1/model.keras"
)  # at a low score, it gives many boxes
CUT_OUTS = {
    "horses.jpg": (425, 200, 610, 365),
    "dog.jpg": (115, 210, 330, 550),
    "person.jpg": (180, 85, 285, 385),
}
OBJECTS, SIZE, RATE = 12, (640, 480), 25
_numbers = count()


def generate_clip(seed: int):
    """Frames in which photos of animals and people cross in two lanes; and their (12, 4) boxes."""
    rng = np.random.default_rng(seed)
    cut_outs = [read_image(PHOTOS / name)[b:d, a:c] for name, (a, b, c, d) in CUT_OUTS.items()]
    photos = [cut_outs[n] for n in rng.integers(len(cut_outs), size=OBJECTS)]
    heights = rng.integers(170, 220, OBJECTS)
    sizes = np.array([(p.shape[1] * h // len(p), h) for p, h in zip(photos, heights, strict=True)])
    lanes = np.arange(OBJECTS) % 2
    speeds = rng.uniform(7, 10, OBJECTS) * (1 - 2 * lanes)
    tops = 230 * lanes + rng.integers(0, 60, OBJECTS)
    for frame in range(22 * OBJECTS + 100):
        lefts = np.where(lanes, SIZE[0], -sizes[:, 0]) + speeds * (frame - 22 * np.arange(OBJECTS))
        corners = np.column_stack([lefts, tops])
        pixels = np.full((*SIZE[::-1], 3), (120, 105, 70), np.uint8)
        for photo, corner, size in zip(photos, corners, sizes, strict=True):
            placing = np.column_stack([np.eye(2) * size[1] / len(photo), corner])
            cv2.warpAffine(photo, placing, SIZE, pixels, borderMode=cv2.BORDER_TRANSPARENT)
        yield pixels, clip_boxes(np.hstack([corners, corners + sizes]), SIZE)


def count_changes(histories: list[list]) -> int:
    return sum(a != b for history in histories for a, b in pairwise(history))


def match_histories(results, ground_truth, column: str) -> list[list]:
    """For each ground-truth object, a column's values in the detections that fit it best."""
    histories = [[] for _ in range(OBJECTS)]
    for result, boxes in zip(results, ground_truth, strict=True):
        detections = result.detections
        detections = (
            detections if detections.track_ids is None else detections[detections.track_ids > 0]
        )
        for number in np.flatnonzero(compute_box_areas(boxes) > 0) if len(detections) else ():
            if (overlaps := iou(boxes[number], detections.xyxy)).max() > 0.5:
                histories[number].append(getattr(detections, column)[overlaps.argmax()])
    return histories


def measure_accuracy() -> None:
    detector, sums = yolo9000.load(FASTEST, names="coco"), Counter()
    for seed in range(3):
        frames, ground_truth = zip(*generate_clip(seed), strict=True)
        plain, tracked = (list(detector.stream(frames, track=track)) for track in (False, True))
        sums.update(
            {
                "true objects": OBJECTS,
                "counted": tracked[-1].objects.total(),
                "boxes": sum(len(result.detections) for result in plain),
                "id switches": count_changes(match_histories(tracked, ground_truth, "track_ids")),
                "label changes without tracking": count_changes(
                    match_histories(plain, ground_truth, "labels")
                ),
                "with it": count_changes(match_histories(tracked, ground_truth, "labels")),
            }
        )
    print("Three generated clips:", ", ".join(f"{name} {n}" for name, n in sums.items()))
    pan = write_pan((560, 512), 60)
    for name, model in {"yolo-fastest": detector, "base": yolo9000.load("base")}.items():
        print(f"A pan over horses, {name}: {list(model.stream(pan, track=True))[-1].objects}")


def write_pan(size: tuple[int, int], frames: int) -> Path:
    photo, path = cv2.imread(str(PHOTOS / "horses.jpg")), work / f"pan-{size[0]}.mp4"
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), RATE, size)
    for left in np.linspace(0, photo.shape[1] - 560, frames).round().astype(int):
        video.write(cv2.resize(photo[:, left : left + 560], size))
    video.release()
    return path


def measure_seconds(*tasks, repeats: int = 3) -> np.ndarray:
    """The least CPU time of each. They take turns, so that they meet the same conditions."""

    def time_once(task) -> float:
        started = time.process_time()
        task()
        return time.process_time() - started

    return np.min([list(map(time_once, tasks)) for _ in range(repeats)], axis=0)


def detect(*arguments: object, output: str = "--out") -> None:
    with redirect_stdout(io.StringIO()):
        output_path = work / f"output-{next(_numbers)}"
        assert main(list(map(str, ["detect", *arguments, output, output_path]))) == 0


def measure_cost() -> None:
    models = {
        "yolo-fastest": (FASTEST, "--names=coco"),
        "a tiny model, 100 boxes": (TINY, "--score=0.001", "--limit=100", "--size=256"),
    }
    for size, frames in (((320, 240), 100), ((1920, 1080), 20)):
        pan = write_pan(size, frames)
        for name, (model, *options) in models.items():
            run = partial(detect, model, pan, *options)
            others = [partial(run, output=option) for option in ("--json", "--table", "--crops")]
            drawn, tracked, *rest = (
                measure_seconds(run, partial(run, "--track"), *others) * 1000 / frames
            )
            what = f"{size[0]} x {size[1]}, {name}"
            print(f"{what}, ms a frame: drawn {drawn:.1f}, also tracked {tracked:.1f}; ", end="")
            print("--json {:.1f}, --table {:.1f}, --crops {:.1f}".format(*rest))
            targets.check_at_most(
                f"{what}: tracking and drawing over drawing", tracked / drawn, 1.3
            )


def measure_results() -> None:
    detector, photo = yolo9000.load(FASTEST, names="coco"), read_image(PHOTOS / "horses.jpg")
    for size in ((640, 480), (4000, 3000)):
        detections = detector.detect(pixels := cv2.resize(photo, size))
        tasks = {
            "detect": partial(detector.detect, pixels),
            "its copy of the array": pixels.copy,
            "counts": detections.counts,
            "crops": detections.crops,
            "plot": detections.plot,
            "notebook": detections._repr_jpeg_,
        }
        times = zip(tasks, 1000 * measure_seconds(*tasks.values(), repeats=9), strict=True)
        print(f"{size[0]} x {size[1]}, ms:", ", ".join(f"{name} {t:.2f}" for name, t in times))


def measure_live() -> None:
    """The delay from a frame's arrival to its result must not grow, however slow the model is."""
    photo, arrivals = read_image(PHOTOS / "horses.jpg"), []

    def simulate_camera(size: tuple[int, int]):
        pixels = cv2.resize(photo, size)
        for _ in range(6 * RATE):
            time.sleep(1 / RATE)
            arrivals.append(time.perf_counter())
            yield pixels

    for model in (FASTEST, "base"):
        (detector := yolo9000.load(model)).detect(photo)
        for size in ((640, 480), (1920, 1080)):
            arrivals.clear()
            stream = detector.stream(simulate_camera(size), live=True)
            delays = [1000 * (time.perf_counter() - arrivals[result.frame]) for result in stream]
            early, late = map(np.median, np.array_split(delays, 2))
            print(
                f"{Path(model).stem}, {size[0]} x {size[1]}: {len(delays)} of {len(arrivals)} "
                f"frames, with a delay of {early:.0f} ms in the first half and {late:.0f} after"
            )


work, targets = make_work_directory("video"), Targets()
parts = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_accuracy, measure_cost, measure_results, measure_live)
}
for part in sys.argv[1:] or parts:
    parts[part]()
targets.exit()
