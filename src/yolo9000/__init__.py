"""An object detector that learns from boxes, image-level labels and coarse labels together."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolo9000.backend_choice import BACKENDS, disable_implicit_mps

if TYPE_CHECKING:
    from yolo9000.data.dataset import Dataset
    from yolo9000.errors import InputError
    from yolo9000.inference.classifier import Classifier
    from yolo9000.inference.detections import Detections
    from yolo9000.inference.detector import Detector
    from yolo9000.inference.ensemble import Ensemble
    from yolo9000.inference.loading import load
    from yolo9000.inference.sorting.job import sort_photos
    from yolo9000.report.html import write_report
    from yolo9000.review.image_selection import select
    from yolo9000.review.label_audit import audit
    from yolo9000.scoring.detection_files import score_detections
    from yolo9000.training.run import fit
    from yolo9000.wordtree import WordTree

__all__ = [
    "Classifier",
    "Dataset",
    "Detections",
    "Detector",
    "Ensemble",
    "InputError",
    "WordTree",
    "audit",
    "fit",
    "load",
    "score_detections",
    "select",
    "sort_photos",
    "write_report",
]

# Imported on first use, so that `--help` and WordTree do not wait for OpenCV or Keras.
_DEFINING_MODULES = {
    "Classifier": "inference.classifier",
    "Dataset": "data.dataset",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Ensemble": "inference.ensemble",
    "InputError": "errors",
    "WordTree": "wordtree",
    "audit": "review.label_audit",
    "fit": "training.run",
    "load": "inference.loading",
    "score_detections": "scoring.detection_files",
    "select": "review.image_selection",
    "sort_photos": "inference.sorting.job",
    "write_report": "report.html",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


disable_implicit_mps()

# If Keras is imported, registering the classes is free, and lets it load model files.
if sys.modules.get("keras") and sys.modules["keras"].backend.backend() in BACKENDS:
    import_module(f"{__name__}.model")
