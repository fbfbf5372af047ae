"""The loggers of `--log`, and checking their packages before a run starts."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from yolo9000.errors import InputError


def check_logging_packages(log: str | None, callbacks: Sequence[Any]) -> None:
    """Keras would import TensorBoard's writer only once it has something to write."""
    keras = sys.modules.get("keras")
    if log or (keras and any(isinstance(c, keras.callbacks.TensorBoard) for c in callbacks)):
        package = "tensorboard" if find_spec("tensorflow") else "tensorboardX"
        if not find_spec(package):
            raise InputError(f"Logging to TensorBoard needs a package: pip install {package}")


def create_loggers(log: str | None, run_directory: Path, rank: int) -> list[Any]:
    """The callbacks for the option `log`. Only rank 0 writes."""
    if log is None or rank > 0:
        return []
    from keras.callbacks import TensorBoard

    return [TensorBoard(run_directory / log, write_graph=False)]
