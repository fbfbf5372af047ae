"""File types by content and suffix, so that a message can say what an unusable file is."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from yolo9000.errors import InputError, format_list, warn_input

VIDEO_SUFFIXES = frozenset(
    """.264 .265 .3g2 .3gp .asf .avi .dav .divx .dv .f4v .flv .h264 .h265 .hevc .ivf .m1v .m2t .m2ts
    .m2v .m4v .mj2 .mjpeg .mjpg .mkv .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogv .qt .rm .rmvb .ts
    .vob .webm .wmv .wtv .y4m""".split()  # noqa: SIM905
)
HEIC, VIDEO = "a HEIC image", "a video"
_SIGNATURE_BYTES = 256
# Content comes first, as downloads and renamed files often have a misleading suffix.
_SIGNATURES = {
    rb"\Z": "an empty file",
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches its content)",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page",
    rb"%PDF": "a PDF document",
    rb"....ftyp(he[iv][cxms]|m[is]f1(?!.{0,32}avi[fs]))": HEIC,
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb".{128}DICM": "a DICOM image",
    rb"\x89HDF": "an HDF5 file",
}
_IMAGE_TYPES = {
    ".3fr .arw .cr2 .cr3 .crw .dng .nef .nrw .orf .pef .raf .rw2 .srw": "a camera's raw image",
    ".jxl": "a JPEG XL image",
    ".jxr .wdp": "a JPEG XR image",
    ".dcm .dicom": "a DICOM image",
    ".nii": "a NIfTI volume",
    ".fit .fits": "a FITS image",
    ".exr .hdr": "a high dynamic range image",
    ".czi .lif .mrxs .nd2 .ndpi .svs .vsi": "a microscope's image",
    ".psd .xcf": "an image editor's document",
    ".pbm .pgm .pnm .ppm": "a Netpbm image",
    ".tga": "a TGA image",
    ".eps .svg": "a vector image",
}
_OTHER_TYPES = {
    ".pt .pth .torchscript": "a PyTorch model",
    ".ckpt": "another library's checkpoint",
    ".safetensors": "a safetensors file",
    ".pb": "a TensorFlow graph",
    ".engine .plan .trt": "a TensorRT engine",
    ".mlmodel": "a Core ML model",
    ".caffemodel": "a Caffe model",
    ".joblib .pickle .pkl": "a Python pickle",
    ".npy .npz": "a NumPy file",
    ".cfg": "a Darknet cfg file",
    ".keras": "a Keras model",
    ".onnx": "an ONNX model",
    ".7z .gz .rar .tar .tgz .zip": "an archive",
    ".csv .json .names .tree .txt .xml .yaml .yml": "a text file",
}


def _index_by_suffix(types: dict[str, str]) -> dict[str, str]:
    return {suffix: name for suffixes, name in types.items() for suffix in suffixes.split()}


UNSUPPORTED_IMAGE_TYPES = _index_by_suffix(_IMAGE_TYPES)
"""The description of each image suffix that is never read from a directory."""
_TYPES = UNSUPPORTED_IMAGE_TYPES | _index_by_suffix(_OTHER_TYPES)


def is_video(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def is_unsupported_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in UNSUPPORTED_IMAGE_TYPES


def warn_unsupported_images(paths: Iterable[str]) -> None:
    """A note for each type among these paths."""
    by_type = defaultdict(list)
    for path in paths:
        by_type[UNSUPPORTED_IMAGE_TYPES[Path(path).suffix.lower()]].append(path)
    for description, group in by_type.items():
        warn_input(
            f"Ignored {format_list(group, 5)}: {description} is not read. "
            "Convert it to PNG or JPEG."
        )


def describe_content(path: Path) -> str | None:
    """A phrase such as "a PDF document", or None if the file has none of the signatures."""
    with path.open("rb") as file:
        return describe_bytes(file.read(_SIGNATURE_BYTES))


def describe_bytes(content: bytes) -> str | None:
    """`describe_content` for a file in memory."""
    start = content[:_SIGNATURE_BYTES]
    matches = (name for pattern, name in _SIGNATURES.items() if re.match(pattern, start, re.DOTALL))
    return next(matches, None)


def describe_file(path: Path) -> str | None:
    """`describe_content`, or else the type that the file's suffix names."""
    return describe_content(path) or (VIDEO if is_video(path) else _TYPES.get(path.suffix.lower()))


def make_model_type_error(path: Path, description: str) -> InputError:
    return InputError(
        f"{path} is {description}, which yolo9000 cannot load as a model. Give base, a run, its "
        "model.keras, a file that `yolo9000 export` wrote, or Darknet's .weights."
    )
