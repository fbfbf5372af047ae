"""Inputs from other libraries, and results in their forms."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support.common import write_file
from support.detectors import draw_squares, make_stub_detector
from yolo9000 import Ensemble, InputError
from yolo9000.errors import InputWarning

PIXELS, BOX = draw_squares([(40, 16)]), [40, 16, 60, 36]
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def encode_image(pixels=PIXELS, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file


@pytest.mark.parametrize(
    "make_source",
    [
        encode_image,
        lambda: encode_image().getvalue(),
        lambda: bytearray(encode_image().getvalue()),
        lambda: encode_image().getbuffer(),
        lambda: TENSOR,
        lambda: TENSOR.permute(1, 2, 0),
        lambda: (TENSOR / 255).bfloat16().requires_grad_(),
    ],
)
def test_every_method_takes_encoded_images_and_tensors(make_source):
    detector = make_stub_detector()
    (from_each,), (result,) = detector.detect_each(make_source()), detector.stream(make_source())
    ensemble = Ensemble([detector])
    for found in (detector(make_source()), from_each, result.detections, ensemble(make_source())):
        np.testing.assert_allclose(found.xyxy, [BOX], atol=0.01)
        np.testing.assert_array_equal(found.crops()[0], PIXELS[16:36, 40:60])


def test_file_object_is_read_like_its_path_and_may_be_closed():
    exif = Image.Exif()
    exif[274] = 6
    content = encode_image(np.rot90(PIXELS).copy(), "JPEG", exif=exif, quality=100).getvalue()
    path, detector = write_file("cut.jpg", content[:-2]), make_stub_detector()
    with pytest.warns(InputWarning, match="lacks its last bytes"):
        with path.open("rb") as file:
            found = detector(file)
        assert found.records() == detector(path).records()
        assert found.plot() == found.plot(path)
    np.testing.assert_allclose(found.xyxy, [BOX], atol=1.01)


def test_calling_a_detector_on_several_images_gives_a_list():
    detector = make_stub_detector()
    batch = torch.stack([TENSOR, TENSOR[[1, 0, 2]]])
    results = detector(batch)
    assert [detector.names[found.class_ids[0]] for found in results] == ["=red", "green"]
    assert detector.detect(batch[1:]).labels == ["green"]
    assert [len(found) for found in detector([PIXELS, encode_image()], score=0.99)] == [0, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "<0 bytes>: it is an empty file"),
        (b"%PDF-1.4 text", "<13 bytes>: it is a PDF"),
        (encode_image().getvalue()[:60], "<60 bytes>: .*truncated"),
        (io.StringIO("text"), "binary mode"),
        (torch.stack([TENSOR, TENSOR]), r"\(2, 3, 96, 128\) is a batch"),
        (TENSOR - 0.5, "floats from 0 to 1"),
    ],
)
def test_bad_input_is_named(source, message):
    with pytest.raises(InputError, match=message):
        make_stub_detector().detect(source)


def test_bytes_are_never_taken_as_a_path():
    Path("a.png").write_bytes(encode_image().getvalue())
    with pytest.raises(InputError, match="<5 bytes>"):
        make_stub_detector().detect(b"a.png")


@pytest.mark.parametrize("tile", [False, True])
def test_normalised_boxes_use_the_size_of_their_own_image(tile):
    images = [PIXELS, draw_squares([(40, 16)], (128, 64))]
    for detector in (make_stub_detector(), Ensemble([make_stub_detector()])):
        for found, height in zip(detector(images, tile=tile), (96, 64), strict=True):
            found, size = pickle.loads(pickle.dumps(found[:1])), [128, height] * 2
            np.testing.assert_allclose(found.xywh, [[50, 26, 20, 20]], atol=0.01)
            np.testing.assert_allclose(found.xywhn * size, [[50, 26, 20, 20]], atol=0.01)
            np.testing.assert_allclose(found.xyxyn * size, [BOX], atol=0.01)


def test_data_frames_have_a_row_for_each_object_and_keep_their_columns_when_empty():
    found = make_stub_detector()(draw_squares([(40, 16)], colour=1))
    score = 1 / (1 + np.exp(-3))
    expected = {"label": "green", "class_id": 1, "score": score, "label_score": score}
    expected |= dict(zip(("x0", "y0", "x1", "y1"), BOX, strict=True))
    for rows in (found.to_polars().to_dicts(), found.to_pandas().to_dict("records")):
        assert rows == [pytest.approx(expected, abs=0.01)]
    assert found[:0].to_polars().schema == found.to_polars().schema
    assert list(found[:0].to_pandas()) == list(expected)
