"""Reading taxonomy tables as trees."""

import pytest

from support.common import write_file
from yolo9000 import InputError, WordTree
from yolo9000.cli import main
from yolo9000.errors import InputWarning
from yolo9000.training.datasets import read_training_data
from yolo9000.training.settings import SourceSettings

pytestmark = pytest.mark.filterwarnings("ignore::yolo9000.errors.InputWarning")
TREE = "bird\n  Anatidae\n    Gadwall\n    Mallard\n  Laridae\n    Ivory Gull\n"
RANKS = (
    "class,family,species\nbird,Anatidae,Gadwall\nbird,Anatidae,Mallard\nbird,Laridae,Ivory Gull\n"
)
BODY = RANKS.partition("\n")[2]
LINKS = "Gadwall,Anatidae\nMallard,Anatidae\nAnatidae,bird\nIvory Gull,Laridae\nLaridae,bird\n"


def reorder_columns(text, order):
    return "\n".join(",".join(line.split(",")[i] for i in order) for line in text.splitlines())


def add_column(heading, *cells):
    return "\n".join(map(",".join, zip(RANKS.splitlines(), (heading, *cells), strict=True)))


def load_taxonomy(text, name="taxonomy.csv"):
    return str(WordTree.load(write_file(name, text)))


@pytest.mark.parametrize(
    "text",
    [
        RANKS,
        BODY,
        "\ufeff" + RANKS.replace(",", ";").replace("\n", ";;\r\n"),
        "Birds of the bay,,\n,,\n" + RANKS.replace(",", " , ") + RANKS,
        reorder_columns(RANKS, [2, 1, 0]),
        reorder_columns(RANKS, [1, 2, 0]),
        reorder_columns(BODY, [2, 1, 0]),
        "Level 1,Level 2,Level 3\n" + BODY,
        "Klasse,Familie,Art\n" + BODY,
        "supercategory,category,name\n" + BODY,
        "group,family,class\n" + BODY,
        "Class,Family Name,Common Name\n" + BODY,
        add_column("id", "1", "2", "3"),
        add_column("notes", "grey", "", "rare"),
        add_column("subspecies", "NA", "-", ""),
        RANKS.replace("bird,Anatidae,Mallard", "Bird,anatidae,Mallard"),
        RANKS.replace("bird,Anatidae,M", ",,M").replace("bird,L", ",L"),
        RANKS.replace("bird,Anatidae,M", ",Anatidae,M").replace(
            "\nbird,L", "\nbird,Laridae,\nbird,L"
        ),
        "class,family,species\nbird\n,Anatidae\n,,Gadwall\n,,Mallard\n,Laridae\n,,Ivory Gull",
        "child,parent\n" + LINKS,
        "Name,Parent\nbird,\n" + LINKS,
        "class,superclass\nbird,bird\n" + LINKS,
        reorder_columns("label,parent_label\n" + LINKS, [1, 0]),
        "id,name,parent_id\n1,bird,\n2,Anatidae,1.0\n3,Laridae,1\n4,Gadwall,2\n5,Mallard,2\n"
        "6,Ivory Gull,3",
        "tax_id,parent_tax_id,rank,scientific_name\n1,1,class,bird\n2,1,family,Anatidae\n"
        "3,1,family,Laridae\n4,2,species,Gadwall\n5,2,species,Mallard\n6,3,species,Ivory Gull",
        "child,parent\nbird,None\n" + LINKS,
        "Exported,2025-03-01\nDate,today\n" + RANKS,
        "dwc:class,dwc:family,dwc:species\n" + BODY,
        "Class,Family (Scientific),Species (English)\n" + BODY,
        "Abteilung,category,label\n" + BODY,
        reorder_columns("Klasse,Familie,Art\n" + BODY, [2, 1, 0]),
        add_column("order", "3", "1", "2"),
        add_column("taxon_order", "1.0E+00", "#DIV/0!", "2"),
        add_column("count", "3", "1", "2") + "\nTotal,,,6",
        "Klasse,Familie,Art\n" + BODY.replace("\nbird,A", "\nBIRD,A"),
        add_column("category", "species", "species", "species"),
        add_column("type", "song", "call", "song"),
        add_column("observer", "Ann", "Ann", "Bo"),
        add_column("Family (English)", "Ducks", "Ducks", "Gulls"),
        add_column("notes", '"grey,\nsmall"', "", "rare"),
        ",Klasse,Familie,Art\n"
        + "".join(f"{n},{row}\n" for n, row in enumerate(BODY.split("\n")[:3])),
    ],
)
def test_taxonomy_reader_accepts_format_variants(text):
    assert load_taxonomy(text) == TREE


def test_table_is_recognised_by_headings_under_any_file_name():
    assert load_taxonomy(RANKS.replace(",", "\t"), "taxonomy.txt") == TREE
    assert (
        load_taxonomy("class\n\tfamily\n\t\tspecies\n", "words.txt")
        == "class\n  family\n    species\n"
    )


def test_aliases_in_a_tree_file_are_not_headings():
    assert load_taxonomy("class | kind\n  dog\n", "words.txt") == "class | kind\n  dog\n"


def test_unused_column_is_reported():
    with pytest.warns(InputWarning, match="from class > family > species. Not used: habitat"):
        assert load_taxonomy(add_column("habitat", "pond", "pond", "ice")) == TREE


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("species\nGadwall\nMallard", "Gadwall\nMallard\n"),
        ("Gadwall\nMallard", "Gadwall\nMallard\n"),
        ("group,kind\ndog,other\ncat,other\ncat,tabby", "cat\n  other\n  tabby\ndog\n  other\n"),
        ("superclass,class\na,other\nb,other", "a\n  other\nb\n  other\n"),
        ("make,model\nFord,Ka\nKia,Rio", "Ford\n  Ka\nKia\n  Rio\n"),
        ("pet\n  dog\n  cat", "pet\n  dog\n  cat\n"),
        ("group,kind\npet,dog\npet,cat\n,car", "car\npet\n  cat\n  dog\n"),
        ("order,family,species\na,,b\na,c,d\na,e,e", "a\n  b\n  c\n    d\n  e\n"),
        ("genus,species,common name\nAnas,A. acuta,Pintail", "Anas\n  A. acuta | Pintail\n"),
        ("level 1,level 2\nking,K\nking,k", "king\n  K\n  k\n"),
        ("group,label\npet,dog\ntoy,car\nNA,person", "person\npet\n  dog\ntoy\n  car\n"),
        ("group,label\npet,dog\n-,person\n,rock", "person\npet\n  dog\nrock\n"),
        ("group,label\npet,dog\n,cat\ntoy,car", "pet\n  cat\n  dog\ntoy\n  car\n"),
        ("group,liquid\nhot,tea\nhot,soup\ncold,milk", "cold\n  milk\nhot\n  soup\n  tea\n"),
        ("group,label,color\npet,dog,#ff0000\npet,cat,#00ff00", "pet\n  cat\n  dog\n"),
        ("group,label,seen\npet,dog,2025-01-02\npet,cat,3.4.2025", "pet\n  cat\n  dog\n"),
        ("level 1,level 2\na,other\nb,other", "a\n  other\nb\n  other\n"),
        ("genus,species\nPica,pica\nPica,hudsonia", "Pica\n  hudsonia\n  pica\n"),
        ("genus,species\nPica,Pica\nPica,Hudsonia", "Pica\n  Hudsonia\n  Pica\n"),
        ("genus,species\nPica,Pica\nPica,Pica pica", "Pica\n  Pica pica\n"),
        ("genus,species,subspecies\nbufo,bufo,bufo", "bufo\n  bufo\n    bufo\n"),
        ("child,parent\npica,Pica\nhudsonia,Pica", "Pica\n  hudsonia\n  pica\n"),
        ("genus,common name,latin name\nLynx,Lynx,Lynx lynx", "Lynx\n  Lynx | Lynx lynx\n"),
        ("species,name\nCanis,pug\nCanis,collie", "Canis\n  collie\n  pug\n"),
        ("id,name,parent_id\n1,a,\n2,b,\n3,other,1\n4,other,2", "a\n  other\nb\n  other\n"),
        ("key,label\nfruit,fig\nfruit,pear\nherb,mint", "fruit\n  fig\n  pear\nherb\n  mint\n"),
        ("pet,dog,pug\npet,cat\ntoy,car", "pet\n  cat\n  dog\n    pug\ntoy\n  car\n"),
        ("name,parent,alias\ndog,pet,hound", "pet\n  dog | hound\n"),
        ("group,label,alias\npet,dog,pal\npet,cat,pal", "pet\n  cat\n  dog\n"),
        ("child,parent\nK,white\nk,black", "black\n  k\nwhite\n  K\n"),
    ],
)
def test_gaps_repeats_and_aliases_are_read(text, tree):
    assert load_taxonomy(text) == tree


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("child,parent\na,b\na,c", "line 3 puts 'a' under 'c', and an earlier line under 'b'"),
        ("child,parent\na,b\nb,a", "The parents of a, b form a cycle"),
        ("id,name,parent_id\n1,a,\n2,b,7", "no row has the id 7, the parent on line 3"),
        (LINKS, "'Anatidae' is in both columns.*`child` and `parent`"),
        ("fruit,apple\nherb,mint\ntree,oak", "line 1: fruit, apple could be headings or labels"),
        ("family,species\n", "has no labels"),
        ("id,name,parent_id\n1,a,\n1,b,\n2,c,1", "line 3 repeats the id 1 of 'a'"),
        ("group,label\npet,dog\ntoy,car\n,person", "group is empty on line 4.*write NA"),
        ("group,label\npet,dog\ntoy,car\n,person\npet,cat", "group is empty on line 4"),
        ("family,species\nAnatidae (Ducks, Geese),Mallard", "line 2 has more cells"),
        ('family,species,notes\na,b,"big\na,c,\na,d,"small"', "Check its quotes on line 2"),
    ],
)
def test_ambiguous_table_errors_name_the_file_and_the_fix(text, message):
    with pytest.raises(InputError, match=f"taxonomy.csv.*{message}"):
        load_taxonomy(text)


@pytest.mark.parametrize(
    ("text", "levels", "tree"),
    [
        (
            "class,status\nhat,on\nhat,off\nvest,on",
            "class,status",
            "hat\n  off\n  on\nvest\n  on\n",
        ),
        ("maker,family,variant\nB,737,800\nB,737,900", "1,2,3", "B\n  737\n    800\n    900\n"),
        ("label,size\ndog,small\ncat,small\ncar,large", "Label", "car\ncat\ndog\n"),
        (
            "group,label,tint\npet,dog,red\npet,cat,tan",
            "group,label|tint",
            "pet\n  cat | tan\n  dog | red\n",
        ),
        ("site,species\nbay,Gadwall\nfen,Gadwall\nfen,Teal", "species", "Gadwall\nTeal\n"),
        ("type,scientific_name\nsong,Pica pica\ncall,Pica pica", "2", "Pica pica\n"),
        ("group,time\nam,dawn\nam,noon", "group,time", "am\n  dawn\n  noon\n"),
        ("17,pet,dog\n23,pet,cat", "2,3", "pet\n  cat\n  dog\n"),
    ],
)
def test_ambiguous_table_requires_named_columns(text, levels, tree):
    with pytest.raises(InputError, match=r"tree convert taxonomy\.csv my\.tree --columns"):
        load_taxonomy(text)
    assert main(["tree", "convert", "taxonomy.csv", "my.tree", "--columns", levels]) == 0
    assert str(WordTree.load("my.tree")) == tree
    assert str(WordTree.load("taxonomy.csv", columns=levels.split(","))) == tree


def test_named_columns_may_be_children_and_parents():
    path = write_file("taxonomy.txt", "Kind,Eltern\n" + LINKS)
    assert str(WordTree.load(path, columns="Eltern, Kind")) == TREE
    with pytest.raises(InputError, match=r"'Art' does not name one column.*Kind, Eltern"):
        WordTree.load(path, columns="Kind,Art")
    with pytest.raises(InputError, match="voc is not a table"):
        WordTree.load("voc", columns="a")


def test_training_explains_how_to_convert_an_ambiguous_table(capsys):
    write_file("gear.csv", "class,status\nhat,on\nhat,off\nvest,on")
    assert main(["train", "--data", "demo", "--tree", "gear.csv"]) == 2
    assert "`yolo9000 tree convert gear.csv my.tree --columns" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RANKS, "levels from class > family > species."),
        (BODY, "levels from 1 > 2 > 3."),
        ("group,label\nNA,dog\npet,cat", "levels from group; names from label. Read as empty: NA."),
        ("child,parent\n" + LINKS, "labels from child; parents from parent."),
    ],
)
def test_columns_are_always_reported(text, message, capsys):
    assert main(["tree", "show", str(write_file("taxonomy.csv", text))]) == 0
    assert capsys.readouterr().err == f"Note: taxonomy.csv: columns used: {message}\n"


def test_tree_command_converts_a_table():
    assert main(["tree", "convert", str(write_file("taxonomy.csv", RANKS)), "birds.tree"]) == 0
    assert str(WordTree.load("birds.tree")) == TREE
    with pytest.raises(InputError, match="Save it as CSV"):
        WordTree.load(write_file("taxonomy.xlsx", b"PK\3\4\0"))


def test_table_joins_boxed_birds_and_their_species(real_data):
    birds = real_data / "photos" / "birds"
    data = read_training_data(
        SourceSettings(birds / "boxes", birds / "species", tree=birds / "taxonomy.csv")
    )
    assert data.tree.path("Bobolink") == ["bird", "Passeriformes", "Icteridae", "Bobolink"]
    assert [data.tree.labels[node] for node in data.boxed_labels] == ["bird"]
    assert {data.tree.labels[n] for n in data.image_labelled.find_used_labels()} == set(
        data.tree.leaves()
    )
