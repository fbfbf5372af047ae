"""Parsing that the commands share."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

from yolo9000.data.formats import READABLE_LAYOUTS
from yolo9000.data.options import BOX_FRAMES
from yolo9000.errors import InputError
from yolo9000.files import read_names

_MODEL_OPTIONS = {"size", "resize", "engine", "precision", "cfg", "names", "anchors", "class_map"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def add_command(commands: Any, name: str, summary: str | None) -> argparse.ArgumentParser:
    # Options that are not given are left out, so that the library's defaults are the only ones.
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    return command


class StoreOnce(argparse.Action):
    """Rejects a repeated option, where argparse would silently drop the first."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if hasattr(options, self.dest):
            parser.error(f"{flag} can be given only once")
        setattr(options, self.dest, value)


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_names_or_file(text: str) -> list[str]:
    """Names separated by commas, or a text file with one on each line."""
    if not os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113 (any length)
        return parse_names(text)
    return list(filter(None, read_names(Path(path))))


def parse_weights(text: str) -> dict[str, float]:
    pairs = (pair.rpartition("=") for pair in parse_names(text))
    try:
        return {name.strip(): float(value) for name, _, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"write {text!r} like a=2,b=0.5") from None


def parse_size(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?:\s*[x,]\s*(\d+))?", text.strip().lower()):
        return int(match[1]), int(match[2] or match[1])
    raise argparse.ArgumentTypeError(f"write {text!r} like 416 or 640x480")


def parse_output_path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the tilde of --json=~/a.json


def parse_numbers(text: str) -> list[float]:
    return [float(number) for number in parse_names(text)]


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="base, a .keras file, a run, an export, or Darknet's .weights",
    )
    add = parser.add_argument_group("model").add_argument
    add(
        "--size",
        type=_parse_input_size,
        metavar="WxH",
        help="the input size, or `image` to use each image's own size",
    )
    add(
        "--resize",
        type=str.lower,
        choices=["letterbox", "stretch", "area"],
        help="how an image is fitted to the input (default: as the model was trained)",
    )
    add(
        "--engine",
        type=str.lower,
        metavar="NAME",
        help="openvino, onnxruntime or keras (default: the fastest installed)",
    )
    add(
        "--precision",
        type=str.lower,
        choices=["float32"],
        help="force float32 (default: bfloat16 on processors that support it)",
    )
    add("--cfg", metavar="FILE", help="Darknet: the .cfg file, if it is not named like the weights")
    add("--names", metavar="FILE", help="Darknet: the class names, or coco or voc")
    add("--anchors", metavar="FILE", help="Darknet: anchors in place of the cfg's")
    add(
        "--map",
        dest="class_map",
        metavar="FILE",
        help="Darknet: the .map file that links each class of --names to a tree node",
    )


def add_read_arguments(parser: Any) -> None:
    add = parser.add_argument
    add(
        "--layout",
        type=str.lower,
        choices=READABLE_LAYOUTS,
        help="the label layout to read, if a directory holds several",
    )
    add(
        "--box-frame",
        type=str.lower,
        choices=BOX_FRAMES,
        help="give `stored` if the boxes were drawn without applying the images' EXIF rotation",
    )


def add_selection(parser: Any) -> None:
    add = parser.add_argument
    add("--classes", type=parse_names, metavar="A,B", help="keep only these classes")
    add(
        "--under",
        type=parse_names,
        metavar="A,B",
        help="keep these classes and their descendants in the tree",
    )
    add("--top", type=int, metavar="N", help="keep the N classes with the most boxes")
    add("--cap", type=int, metavar="N", help="keep about N training images of each class")


def add_sources(parser: argparse.ArgumentParser, kinds: str) -> argparse.Action:
    return parser.add_argument("sources", metavar="SOURCE", nargs="+", help=kinds)


def _parse_input_size(text: str) -> Any:
    return "image" if text.lower() == "image" else parse_size(text)


def list_model_files(options: dict[str, Any]) -> list[str | None]:
    """The files that `add_model`'s options name."""
    return [options.get(key) for key in ("model", "cfg", "names", "anchors", "class_map")]


def open_model(options: dict[str, Any], method: str) -> Any:
    """Load the model that `add_model`'s options name, taking them out of `options`."""
    from yolo9000.inference.loading import load

    path = options.pop("model")
    needs_tensorflow = (
        path.lower().endswith(".tflite")
        or parse_output_path(path).joinpath("saved_model.pb").is_file()
    )
    if needs_tensorflow and sys.modules.get("tensorflow", True) is None:
        del sys.modules["tensorflow"]  # undo `prepare_backend`
    keys = options.keys() & _MODEL_OPTIONS
    runner = load(path, **{key: options.pop(key) for key in keys})
    if not hasattr(runner, method):
        kind, other = ("classifier", "classify") if method == "detect" else ("detector", "detect")
        raise InputError(f"{path} is a {kind}. Run it with `yolo9000 {other}`.")
    return runner
