"""HEIC and JPEG 2000 are read. A file of another type is named as what it is."""

import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.common import load_labelled_boxes, write_file, write_image
from support.detectors import draw_squares, make_stub_detector
from yolo9000 import Dataset, InputError, load
from yolo9000.data.images import read_image, read_image_size
from yolo9000.errors import InputWarning

# The VPS, SPS, PPS and slice of one 64 x 32 HEVC frame: red on the left and green on the right.
HEVC_UNITS = [
    bytes.fromhex("40010c01ffff01600000030090000003000003001e959809"),
    bytes.fromhex("42010101600000030090000003000003001ea02082165959ae4caf016808000003000800000300c840"),
    bytes.fromhex("4401c173d089"),
    bytes.fromhex("2801af1d80f00e08ffe3983f94bc2e6a6155072f1bf1f0ff13f7"),
]  # fmt: skip


def make_box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def make_heic(quarter_turns=0):
    *parameter_sets, image_slice = HEVC_UNITS
    version = bytes(4)
    configuration = make_box(
        b"hvcC",
        bytes.fromhex("0101600000009000000000001ef000fcfdf8f800000f03"),
        *(struct.pack(">BHH", unit[0] >> 1, 1, len(unit)) + unit for unit in parameter_sets),
    )
    size = make_box(b"ispe", version, struct.pack(">II", 64, 32))
    properties = make_box(b"ipco", configuration, size, make_box(b"irot", bytes([quarter_turns])))
    associations = make_box(b"ipma", version, struct.pack(">IH4B", 1, 1, 3, 0x81, 2, 0x83))
    item = make_box(b"infe", struct.pack(">B3xHH4sx", 2, 1, 0, b"hvc1"))
    file_type = make_box(b"ftyp", b"heic", version, b"mif1heic")
    data = struct.pack(">I", len(image_slice)) + image_slice
    location = struct.pack(">2B4H2I", 0x44, 0, 1, 1, 0, 1, len(file_type) + 8, len(data))
    metadata = make_box(
        b"meta",
        version,
        make_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        make_box(b"pitm", version, b"\0\1"),
        make_box(b"iloc", version, location),
        make_box(b"iinf", version, b"\0\1", item),
        make_box(b"iprp", properties, associations),
    )
    return file_type + make_box(b"mdat", data) + metadata


@pytest.mark.parametrize(("name", "quarter_turns"), [("a.HEIC", 0), ("a.heif", 1), ("a.jpg", 3)])
def test_heic_is_read_upright_under_any_name(name, quarter_turns):
    stored = np.repeat([[(255, 0, 0)] * 32 + [(0, 255, 0)] * 32], 32, axis=0)
    expected = np.rot90(stored, quarter_turns)
    pixels = read_image(write_file(name, make_heic(quarter_turns)))
    assert read_image_size(name) == expected.shape[1::-1]
    assert np.abs(pixels - expected).mean() < 5


def test_heic_and_jpeg_2000_are_images_of_a_dataset_and_of_a_directory():
    write_file("set/a.heic", make_heic())
    for name in ("b.jp2", "c.j2k"):
        Image.fromarray(draw_squares([(8, 4)], (64, 32))).save(f"set/{name}")
        np.testing.assert_array_equal(read_image(f"set/{name}"), draw_squares([(8, 4)], (64, 32)))
    assert [len(result.detections) for result in make_stub_detector().stream("set")] == [2, 1, 1]
    for stem in "abc":
        write_file(f"set/{stem}.txt", "0 .5 .5 .5 .5")
    assert load_labelled_boxes("set") == [("0", [16, 8, 48, 24])] * 3


def test_dataset_reports_images_of_unsupported_types():
    for name in ("cat", "dog"):
        write_image(f"pets/{name}/a.png")
    write_file("pets/dog/b.NEF", "II*")
    with pytest.warns(InputWarning, match=r"dog.b\.NEF: a camera's raw image is not read"):
        assert len(Dataset.load_image_labels("pets").split("train")) == 2


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    with pytest.raises(InputError, match=r"a\.heic: it is a HEIC image.*'yolo9000\[heic\]'\.$"):
        read_image(write_file("a.heic", make_heic()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("photos", "it is a directory"),
        ("missing.jpg", "No such file"),
        ("a.dcm", "it is a DICOM image"),
        ("a.CR3", "it is a camera's raw image"),
        ("renamed.jpg", "it is a JPEG XL image"),
        ("download.png", "it is an HTML page"),
        ("a.mp4", "it is a video"),
        ("large.png", "Split it into smaller images"),
        ("floats.tif", "Give uint8, uint16, or floats from 0 to 1."),
        ("cut.heic", "If an image viewer opens it"),
    ],
)
def test_unreadable_image_error_names_the_file_type(name, expected, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3000)
    Path("photos").mkdir()
    write_file("a.dcm", bytes(128) + b"DICM")
    write_file("a.CR3", make_box(b"ftyp", b"crx "))
    write_file("renamed.jpg", b"\xff\x0a" + bytes(20))
    write_file("download.png", "<!DOCTYPE html><title>Sign in</title>")
    write_file("a.mp4", make_box(b"ftyp", b"isom"))
    write_image("large.png", (100, 100))
    Image.fromarray(np.full((8, 8), 300, np.float32)).save("floats.tif")
    write_file("cut.heic", make_heic()[:100])
    with pytest.raises(InputError, match=name) as error:
        make_stub_detector().detect(name)
    assert expected in str(error.value)
    assert "remove" not in str(error.value).lower()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolov5n.pt", "a PyTorch model"),
        ("yolo.h5", "an HDF5 file"),
        ("old.keras", "an HDF5 file"),
        ("yolo.cfg", "a Darknet cfg file"),
        ("yolo.weights", "a Git LFS pointer"),
        ("photo.png", "an image"),
        ("model.rknn", "of an unknown type"),
    ],
)
def test_invalid_model_error_names_the_file_type(name, expected):
    with zipfile.ZipFile("yolov5n.pt", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    for path in ("yolo.h5", "old.keras"):
        write_file(path, b"\x89HDF\r\n\x1a\n" + bytes(20))
    write_file("yolo.cfg", "[net]\n")
    write_file("yolo.weights", "version https://git-lfs.github.com/spec/v1\n")
    write_image("photo.png")
    write_file("model.rknn", b"RKNN" * 9)
    with pytest.raises(InputError, match=f"^{name} is {expected}") as error:
        load(name)
    assert "again" not in str(error.value)
