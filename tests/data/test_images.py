"""Decoding images of any orientation and bit depth, and letterboxing them."""

import json
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.common import write_file, write_image
from yolo9000 import Dataset, InputError
from yolo9000.cli import main
from yolo9000.data.images import (
    Letterboxed,
    read_image,
    read_image_header,
    read_image_size,
    read_reduced,
)
from yolo9000.errors import InputWarning

RAMP = np.linspace(0, 255, 48 * 32 * 3).reshape(32, 48, 3).round().astype(np.uint8)
# For each EXIF orientation, how the upright pixels are stored.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def write_deep_tiff(path, pixels, orientation=1):
    """16-bit RGB with an orientation, which neither Pillow nor OpenCV writes."""
    height, width, _ = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: 2, 273: 8, 274: orientation, 277: 3}
    tags |= {278: height, 279: pixels.size * 2}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + pixels.size * 2) + pixels.astype("<u2").tobytes()
    return write_file(path, start + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    "kind",
    ["tif", "lzw.tif", "grey.tif", "grey.deep.tif", "deep.tif", "png", "webp", "avif", "jpg"],
)
def test_every_orientation_is_decoded_upright(kind, orientation):
    upright = RAMP // 2 + np.uint8(np.arange(48) * 2.6)[:, None]
    upright = upright[..., [0] * 3] if "grey" in kind else upright
    stored, path, exif = STORED[orientation](upright), f"a.{kind}", Image.Exif()
    stored = stored[..., 0] if "grey" in kind else stored
    stored = stored * np.uint16(257) if "deep" in kind else stored
    exif[0x0112] = orientation
    if kind == "deep.tif":
        write_deep_tiff(path, stored, orientation)
    else:
        options = {"compression": "tiff_lzw"} if "lzw" in kind else {}
        Image.fromarray(stored).save(path, exif=exif, **options)
    assert read_image_header(path) == ((48, 32), stored.shape[1::-1], orientation)
    pixels, size = read_reduced(path, lambda size: size)
    assert size == (48, 32)
    with Image.open(path) as opened:
        for image in (pixels, read_image(opened)):
            np.testing.assert_allclose(image, upright, atol=0 if "tif" in kind else 12)


def test_exif_rotation_is_applied_everywhere():
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (0, 0, 20, 20))
    exif[0x0112] = 6
    image.save("turned.jpg", exif=exif)
    pixels = read_image("turned.jpg")
    assert read_image_size("turned.jpg") == (20, 40)
    assert pixels[:15].min() > 240 > 15 > pixels[25:].max()
    with Image.open("turned.jpg") as opened:
        np.testing.assert_array_equal(read_image(opened), pixels)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "LA"])
def test_any_colour_mode_gives_rgb(mode):
    Image.new("RGB", (4, 2), (102,) * 3).convert(mode).save("image.tif")
    assert read_image("image.tif").tolist() == [[[102] * 3] * 4] * 2


def test_sixteen_bits_are_scaled_not_clipped():
    Image.fromarray(np.array([[300, 60000]], np.uint16)).save("deep.png")
    assert read_image("deep.png")[0, :, 0].tolist() == [1, 234]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ((66, 194), (66, 194)),
        ((264, 776), (66, 194)),  # 10 bits
        ((1056, 3104), (66, 194)),
        ((4224, 12416), (66, 194)),
        ((16900, 49700), (66, 194)),
        ((30000, 40000), (117, 156)),  # a dull image of the full range
        ((10 * 257, 20 * 257), (10, 20)),  # a dark 8-bit image, widened
        ((30264, 30774), (0, 255)),  # thermal
        ((7000, 7510), (0, 255)),
        ((30000, 30009), (123, 132)),  # noise alone stays flat
    ],
)
def test_sixteen_bit_files_are_scaled_by_their_value_range(values, levels, channels, suffix):
    pixels = np.full((200, 300, channels), values[0], np.uint16)
    pixels[20:24, 30:34] = values[1]
    pixels[..., 3:] = 65535
    pixels[100, 100], pixels[150, 9] = 65535, 0  # a hot pixel, and a dead one
    cv2.imwrite(path := f"a{suffix}", pixels)
    with Image.open(path) as opened:
        for source in (path, opened, pixels):
            for read in (read_image(source), read_reduced(source, lambda size: size)[0]):
                assert read[[0, 21], 31].tolist() == [[level] * 3 for level in levels]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("cold", [7000, 30264])
def test_no_data_border_keeps_thermal_image_contrast(cold, channels):
    pixels = np.zeros((100, 150, channels), np.uint16)
    pixels[9:91, 19:131] = cold // 2  # as resampling leaves it
    pixels[10:90, 20:130] = cold
    pixels[40:50, 40:50], pixels[40:50, 60:70] = cold + 200, cold + 510
    cv2.imwrite("a.png", pixels)
    assert read_image("a.png")[45, [0, 30, 45, 65], 0].tolist() == [0, 0, 100, 255]


def test_bright_objects_on_black_are_not_treated_as_thermal():
    pixels = np.zeros((100, 150), np.uint16)
    pixels[40:60, 30:50], pixels[40:60, 60:80] = 3200, 4000
    cv2.imwrite("a.png", pixels)
    assert read_image("a.png")[45, [0, 45, 65], 0].tolist() == [0, 200, 250]


def test_high_bit_depth_keeps_channel_order_and_signed_contrast():
    cv2.imwrite("a.png", RAMP[..., ::-1] * np.uint16(16))
    np.testing.assert_array_equal(read_image("a.png"), RAMP)
    cv2.imwrite("signed.tif", np.int16([[-1000] * 4 + [-490] * 4] * 4))
    assert read_image("signed.tif")[0, [0, 7], 0].tolist() == [0, 255]


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_extra_pages_give_a_warning(name):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("white", "black"))
    first.save(name, save_all=True, append_images=[second])
    with pytest.warns(InputWarning, match=f"{name} has several pages"):
        assert read_image(name).min() > 250


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@pytest.mark.parametrize("missing", [1, 2, 20, 100])
def test_truncated_jpeg_is_read(missing, options):
    noise = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)
    Image.fromarray(cv2.resize(noise, (320, 256))).save(path := Path("whole.jpg"), **options)
    write_file("cut.jpg", path.read_bytes()[:-missing])
    with pytest.warns(InputWarning, match=r"cut\.jpg lacks its last bytes"):
        pixels, size = read_reduced("cut.jpg", lambda size: size)
    assert size == (320, 256)
    np.testing.assert_array_equal(pixels[:230], read_image(path)[:230])
    with pytest.raises(InputError, match="truncated"):
        read_image(write_file("cut.jpg", path.read_bytes()[: path.stat().st_size * 3 // 4]))


def test_arrays_must_have_a_known_range_and_shape():
    assert read_image(np.full((2, 2), 0.2))[0, 0].tolist() == [51, 51, 51]
    with pytest.raises(InputError, match="floats from 0 to 1"):
        read_image(np.full((2, 2, 3), 200.0))
    with pytest.raises(InputError, match=r"not \(3, 8, 8\)"):
        read_image(np.zeros((3, 8, 8), np.uint8))


def test_corrupt_file_errors_name_the_file():
    whole = write_image("whole.jpg", (400, 400)).read_bytes()
    for content in (b"", b"text", whole[: len(whole) // 2]):
        with pytest.raises(InputError, match=r"broken\.jpg"):
            read_image(write_file("broken.jpg", content))


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@pytest.mark.parametrize("size", [(900, 301), (50, 80)])
def test_boxes_map_back_to_the_original_pixels(resize, size):
    image = np.zeros((size[1], size[0], 3), np.uint8)
    box = np.rint(np.array([0.2, 0.3, 0.6, 0.9]) * (size * 2)).astype(int)
    image[box[1] : box[3], box[0] : box[2], 0] = 255
    letterboxed = Letterboxed(image, (160, 96), resize)
    rows, columns = np.nonzero(letterboxed.pixels[..., 0] > 128)
    seen = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    np.testing.assert_allclose(letterboxed.to_original(seen)[0], box, atol=max(size) / 96 * 0.6)


def test_check_lists_images_that_are_read_in_part_and_passes():
    write_file("set/cut.jpg", write_image("whole.jpg", (320, 256)).read_bytes()[:-20])
    write_image("set/pages.tif", save_all=True, append_images=[Image.new("RGB", (9, 9))])
    for stem in ("cut", "pages"):
        write_file(f"set/{stem}.txt", "0 .5 .5 .2 .2")
    assert main(["check", "set", "--json=c.json"]) == 0
    report = json.loads(Path("c.json").read_text())
    (locations,) = [sorted(d["where"]) for d in report["defects"] if "in part" in d["defect"]]
    assert report["images"] == len(locations) == 2
    assert "cut.jpg lacks its last bytes" in locations[0]
    assert "pages.tif has several pages" in locations[1]


def test_label_file_pairs_with_the_jpeg_beside_its_original():
    write_image("set/a.jpg")
    write_image("set/a.jp2", size=(50, 25))
    write_file("set/a.txt", "0 .5 .5 .5 .5")
    boxed = [sample for sample in Dataset.load("set").split("train") if len(sample.boxes)]
    assert [(sample.path.name, sample.size) for sample in boxed] == [("a.jpg", (100, 50))]
