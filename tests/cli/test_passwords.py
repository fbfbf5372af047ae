"""No message holds a password, whichever argument the address was given as."""

import traceback
from pathlib import Path

import pytest

import yolo9000
from support.common import write_image
from support.detectors import make_stub_detector
from yolo9000 import Dataset, InputError, WordTree
from yolo9000.cli import main
from yolo9000.passwords import redact_addresses

SECRET = "s3cretPW"
ADDRESS = f"http://me:{SECRET}@127.0.0.1:9/cam?key={SECRET}"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("No rtsp://me:se cret@cam:554/live. Retry.", "No rtsp://cam:554/live. Retry."),
        ("No 'source=http://me:s@cret@cam/a'.", "No 'source=http://cam/a'."),
        ("No http://me:se/cret@cam or http://cam?pwd=secret:", "No http://... or http://cam:"),
        (r"No C:\a\http:\me:secret@cam\live", r"No C:\a\http:\cam\live"),
        ("No /a/http:/me:secret@cam/model.keras", "No /a/http:/cam/model.keras"),
        ("No me:secret@cam/live", "No cam/live"),
        ("Use http://cam:80/a, not a@2x.png", "Use http://cam:80/a, not a@2x.png"),
        (r"AP@0.5 of C:\photos\a@b=c.jpg: 1", r"AP@0.5 of C:\photos\a@b=c.jpg: 1"),
    ],
)
def test_addresses_in_a_message_are_redacted(message, expected):
    assert redact_addresses(message) == expected


@pytest.mark.parametrize("argument", [ADDRESS, Path(ADDRESS)])
@pytest.mark.parametrize(
    "call",
    [
        lambda source: make_stub_detector().detect(source),
        lambda source: list(make_stub_detector().detect_each([source])),
        lambda source: list(make_stub_detector().stream(f" {source}")),
        lambda source: make_stub_detector().evaluate(source),
        lambda source: Dataset.from_images([source], [[[0, 0, 5, 5]]], [["a"]]).save("o", "coco"),
        yolo9000.load,
        Dataset.load,
        WordTree.load,
    ],
)
def test_no_exception_holds_a_password(call, argument):
    with pytest.raises(InputError) as error:
        call(argument)
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "arguments",
    [
        ["detect", "model", f"source={ADDRESS}"],
        ["detect", "model", f" {ADDRESS}"],
        ["detect", "model", f"'{ADDRESS}'"],
        ["detect", "model", f"{ADDRESS[1:]}/{'x' * 300}"],
        ["detect", "model", "a.png", "--source", ADDRESS],
        ["detect", f"model={ADDRESS}", "a.png"],
        ["classify", "model", ADDRESS],
        ["check", ADDRESS],
        [ADDRESS],
    ],
)
def test_no_command_prints_a_password(arguments, capfd):
    write_image("a.png")
    assert main(arguments) != 0
    printed = "".join(capfd.readouterr())
    assert "127.0.0.1:9/cam" in printed
    assert SECRET not in printed
