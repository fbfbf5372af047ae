"""Prints Ultralytics' images a second, for `loader.py` and `gpu.py`.

    ultralytics_speed.py load DATA_YAML WORKER_COUNT cached|uncached
    ultralytics_speed.py detect WEIGHTS INPUT_SIZE IMAGE_DIRECTORY

Ultralytics is AGPL, so this runs in an environment of its own, and shares only files with us.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

BATCH_SIZE, DETECTION_BATCH_SIZES, SECONDS = 16, (32, 64), 5


def measure_loading(data_yaml: str, worker_count: str, cache: str) -> list[float]:
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    data = check_det_dataset(data_yaml, autodownload=False)
    config = get_cfg(overrides={"imgsz": 640, "cache": cache == "cached" and "ram"})
    dataset = build_yolo_dataset(config, data["train"], BATCH_SIZE, data)
    loader = build_dataloader(dataset, BATCH_SIZE, int(worker_count))
    for _ in loader:  # starts the workers
        pass
    started, image_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SECONDS:
        image_count += sum(len(batch["img"]) for batch in loader)
    return [image_count / elapsed]


def measure_detection(weights: str, size: str, directory: str) -> list[float]:
    """From files and from arrays, each at its best batch size."""
    import cv2
    from ultralytics import YOLO

    model, paths = YOLO(weights), sorted(Path(directory).iterdir())
    arrays = [cv2.imread(str(path)) for path in paths]
    options = {"imgsz": int(size), "quantize": 16, "verbose": False, "stream": True}

    def measure_rate(sources: list, batch_size: int) -> float:
        started = time.perf_counter()
        for source in sources:
            for result in model.predict(source, batch=batch_size, **options):
                result.boxes.data.cpu()
        return len(paths) / (time.perf_counter() - started)

    file_rates, array_rates = [], []
    for batch_size in DETECTION_BATCH_SIZES * 2:  # the first round of each is slower
        file_rates.append(measure_rate([directory], batch_size))
        batches = [arrays[i : i + batch_size] for i in range(0, len(arrays), batch_size)]
        array_rates.append(measure_rate(batches, batch_size))
    return [max(file_rates), max(array_rates)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as config_directory:
        Path(config_directory, "Ultralytics").mkdir()
        Path(config_directory, "Ultralytics", "Arial.ttf").touch()  # or it is downloaded
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=config_directory)
        from ultralytics import settings

        settings.update(sync=False)
        function = {"load": measure_loading, "detect": measure_detection}[sys.argv[1]]
        print("\n", *function(*sys.argv[2:]))
