"""Boxes in CSV files: plain ones, and Open Images'."""

import pytest

from support.common import load_labelled_boxes, write_file, write_image
from yolo9000 import Dataset, InputError, csv_files

BOX = [20, 15, 40, 35]
HEADER = "image,label,xmin,ymin,xmax,ymax\n"


def write_table(text):
    write_image("set/img/007.png")
    write_image("set/img/b.png")
    return write_file("set/boxes.csv", text)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "007.png,cat,20,15,40,35",
        "\ufeffMy boxes\r\n\r\nFile Name;Class;X1;Y1;X2;Y2\r\n;;;;;\r\n"
        "IMG\\007.PNG; cat ;20,0;15;40;35\r\n\r\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\rimg/007.png,100,50,cat,20,15,40,35\r",
        "label_name\tbbox_x\tbbox_y\tbbox_width\tbbox_height\timage_name\ncat\t20\t15\t20\t20\t007",
        'image, label, cx, cy, w, h\n"007.png", "cat", 0.3, 0.5, 0.2, 4e-1',
        'ImageID,LabelName,XMin,XMax,YMin,YMax\n007,cat,"0,2","0,4","0,3","0,7"',
        "img/007.png,20,15,40,35,cat",
        "img/b.png,,,,,\nimg/007.png,20,15,40,35,cat",
        "cat,20,15,20,20,007.png,100,50",
    ],
)
def test_box_table_reader_accepts_format_variants(text):
    assert load_labelled_boxes(write_table(text)) == load_labelled_boxes("set") == [("cat", BOX)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "\nb.png,cat,20,5,15,40,35", "line 3 has more cells"),
        (HEADER + "b.png,cat,20,15,40,35\nb.png,cat,20 px,15,40,35", "line 3 has '20 px'"),
        (HEADER + "b.png,,20,15,40,35", "line 2 needs a label"),
        (HEADER + ",cat,20,15,40,35", "line 2 names no image"),
        (HEADER + "b,cat,20,15,40,35\n" + "b,cat,0,0,1,1\n" * 2, "mixes fractions"),
        ("image,label,x,y,w,h\nb.png,cat,.5,.5,.1,.1", "centre or its corner"),
        ("image,label,a,b,c,d\nb.png,cat,1,2,3,4", "needs a header"),
        ((HEADER + "b.png,cat,1,2,3,4").encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_box_table_errors_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        Dataset.load(write_table(text))


def test_splits_backgrounds_and_missing_images_span_chunks(monkeypatch):
    monkeypatch.setattr(csv_files, "_CHUNK_CHARACTERS", 5)
    rows = [
        "image,split,label,xmin,ymin,xmax,ymax,difficult",
        '007.png,,"tabby\ncat",20,15,40,35,TRUE',
        "b.png,Valid,,,,,",
        "gone.png,train,dog,1,1,9,9",
        "007.png,train,dog,1,1,9,9,0",
    ]
    dataset = Dataset.load(write_table("\n".join(rows)))
    assert load_labelled_boxes(dataset) == [("tabby cat", BOX), ("dog", [1, 1, 9, 9])]
    assert dataset.split("train")[0].difficult.tolist() == [True, False]
    assert [(s.path.name, len(s.boxes)) for s in dataset.split("val")] == [("b.png", 0)]
    assert dataset.notes == ("listed images that are missing: 1 (gone.png)",)


def test_only_verified_classes_count_as_boxed():
    write_table(
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n007,/m/c,0,1,0,1,1\nb,/m/d,0,1,0,1,-1"
    )
    write_file("set/class-descriptions.csv", "/m/c,Cat\n/m/d,Dog")
    checks = "007,verification,/m/d,0\nb,machine,/m/c,0.8\nb,verification,/m/unboxable,1"
    write_file("set/imagelabels.csv", "ImageID,Source,LabelName,Confidence\n" + checks)
    dataset = Dataset.load("set")
    assert dataset.classes == ("Cat", "Dog")
    first, second = dataset.split("train")
    assert (first.covers, second.covers) == ({0, 1}, {1})
    assert (first.difficult.tolist(), second.difficult.tolist()) == ([True], [False])


def test_open_images_slice_loads(real_data):
    dataset = Dataset.load(real_data / "openimages")
    assert {name: len(samples) for name, samples in dataset.splits.items()} == {
        "train": 10,
        "val": 16,
    }
    assert dataset.tree.path("Man") == ["Person", "Man"]
    first = dataset.split("train")[0]
    assert (first.path.stem, dataset.classes[first.labels[0]]) == ("000002b66c9c498e", "Person")
    expected = [0.0125, 0.148438, 0.195312, 0.5875]
    assert first.boxes[0] / (first.size * 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "box"),
    [
        ("900.5;2;1,200;9", [900.5, 2, 1200, 9]),
        ("900,5;2;1.200;9", [900.5, 2, 1200, 9]),
        ("900;2;1,200.5;9", [900, 2, 1200.5, 9]),
        ("900;2;1.200,5;9", [900, 2, 1200.5, 9]),
        ("900;2;1\xa0200;9", [900, 2, 1200, 9]),
        ("1,125;2;900,5;9", [1.125, 2, 900.5, 9]),
        ("1.125;2;900;9", [1.125, 2, 900, 9]),
        ("900;2;1,200;9", None),
        ("900,5;2.5;1.200;9", None),
    ],
)
def test_thousands_separator_follows_the_decimal_mark(cells, box):
    write_image("set/a.png", (1300, 10))
    write_file("set/boxes.csv", f"{HEADER.replace(',', ';')}a.png;cat;{cells}")
    if box:
        assert load_labelled_boxes("set") == [("cat", box)]
    else:
        with pytest.raises(InputError, match=r"line 2 has '1.200', which is ambiguous"):
            Dataset.load("set")


def test_stray_quote_changes_no_other_row():
    rows = HEADER + '"b.png","a, b",20,15,40,35\n\n007,c,1,2,30,40\n'
    plain = load_labelled_boxes(write_table(rows))
    assert load_labelled_boxes(write_table(rows + '007,5" nail,20,15,40,35')) == [
        *plain,
        ('5" nail', BOX),
    ]


def test_fast_path_matches_csv_parser(monkeypatch):
    rows = '"b.png","a, b",20,15,40,35\n\n,,\n007, c ,1,"2,5",30,40,\nb.png,"",,\n007,c,5,5,9,9'
    expected = [("a, b", BOX), ("c", [1, 2.5, 30, 40]), ("c", [5, 5, 9, 9])]
    assert csv_files._has_plain_quotes(rows, ",")
    for is_fast in (True, False):
        monkeypatch.setattr(csv_files, "_has_plain_quotes", lambda *_, answer=is_fast: answer)
        assert load_labelled_boxes(write_table(HEADER + rows)) == expected
        with pytest.raises(InputError, match="line 8 needs a label"):
            Dataset.load(write_table(f"{HEADER}{rows}\nb.png,,1,2,3,4"))
