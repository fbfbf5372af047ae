"""Usage: python detect_with_dask.py MODEL DIRECTORY OUT.csv [SCHEDULER_ADDRESS]"""

import sys
from pathlib import Path

import polars as pl
from distributed import Client, LocalCluster

import yolo9000
from yolo9000.inference.sources import list_media_files

IMAGES_PER_TASK = 200


def detect_in_files(paths, detector):
    """A row for each object. An unreadable file has one row, with its error."""
    frames = [
        pl.DataFrame({"image": [result.source], "error": [result.error]})
        if result.error
        else result.detections.to_polars().select(pl.lit(result.source).alias("image"), pl.all())
        for result in detector.stream(paths)
    ]
    return pl.concat(frames, how="diagonal")


def detect_on_cluster(client, detector, paths, images_per_task=IMAGES_PER_TASK):
    chunks = [paths[i : i + images_per_task] for i in range(0, len(paths), images_per_task)]
    shared_detector = client.scatter(detector, broadcast=True)
    tasks = client.map(detect_in_files, chunks, detector=shared_detector, retries=2)
    return pl.concat(client.gather(tasks), how="diagonal")


def main(model, directory, output_path, address=None):
    # float32 gives the same results on processors with and without bfloat16.
    detector = yolo9000.load(model, precision="float32")
    paths = list_media_files(str(Path(directory).absolute()), videos=False)
    cluster = address or LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with Path(output_path).open("xb") as file, Client(cluster) as client:
        detect_on_cluster(client, detector, paths).write_csv(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
