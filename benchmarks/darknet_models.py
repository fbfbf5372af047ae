"""Trained Darknet models' mAP, and the cost of loading YOLOv3. About a minute."""

import json
import shutil
from dataclasses import replace

import numpy as np

import yolo9000
from common import Targets, format_maps, get_data_directory, make_work_directory, run_python

YOLOV3_FLOATS = 62_001_757
LOAD = """
import json, pathlib, sys, time, yolo9000.model.darknet, yolo9000.inference.loading
def read_memory(key):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(key)[1].split()[0])
before, started = read_memory("VmRSS:"), time.perf_counter()
yolo9000.load(sys.argv[1], engine="keras")
print(json.dumps([time.perf_counter() - started, read_memory("VmHWM:") - before]))
"""
data, targets = get_data_directory(), Targets()

weights = make_work_directory("darknet") / "yolov3.weights"
shutil.copyfile(data / "darknet" / "yolov3.cfg", weights.with_suffix(".cfg"))
header = np.array([0, 2, 0, 0, 0], "<i4").tobytes()
weights.write_bytes(header + np.random.default_rng(0).random(YOLOV3_FLOATS, np.float32).tobytes())
for backend in ("torch", "tensorflow"):
    seconds, memory = json.loads(run_python("-c", LOAD, weights, backend=backend)["output"])
    targets.check_at_most(f"loading YOLOv3 on {backend}, seconds", seconds, 3)
    targets.check_at_most(
        "its extra memory over the file's size", memory / weights.stat().st_size, 2.5
    )
weights.unlink()

voc = yolo9000.Dataset.load(data / "voc100" / "gts" / "pascalvoc_format")
# The reference figures, from OpenCV 4.14, count VOC's difficult boxes and leave out crowds.
counted = [replace(s, difficult=np.zeros_like(s.difficult)) for s in voc.split("train")]
coco = yolo9000.Dataset.load(data / "coco50")
uncrowded = [
    replace(s, boxes=s.boxes[rows], labels=s.labels[rows], difficult=s.difficult[rows])
    for s in coco.split("val")
    for rows in [~s.difficult]
]
sets = {
    "voc": replace(voc, splits={"val": counted}),
    "coco": replace(coco, splits={"val": uncrowded}),
}
for model, names, reference in [
    ("tiny-yolov2-trial3", "voc", 0.435),
    ("yolo-fastest-1.1", "coco", 0.321),
    ("yolo-fastest-1.1-xl", "coco", 0.422),
]:
    scores = yolo9000.load(data / "weights" / f"{model}.weights", names=names).evaluate(sets[names])
    print(f"{model}: {format_maps(scores)}")
    targets.check_at_most(f"  mAP50 off {reference} by", abs(scores.map50 - reference), 0.01)
targets.exit()
