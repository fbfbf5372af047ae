"""Importing the libraries of the package's extras."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from yolo9000.errors import InputError


def import_optional(name: str, extra: str = "fast") -> Any:
    """Import an optional library, with usage reporting switched off for the whole process.

    OpenVINO and ONNX Runtime would report as soon as they are imported, even by another library.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if not find_spec(name):
        raise InputError(f"This needs {name}. Install it, or yolo9000's extra [{extra}].")
    return import_module(name)
