"""Taxonomy tables with the columns that eBird, iNaturalist, BirdCLEF and GBIF export."""

import pytest

from support.common import write_file
from yolo9000 import InputError, WordTree

pytestmark = pytest.mark.filterwarnings("ignore::yolo9000.errors.InputWarning")

EBIRD_API = (
    "SCIENTIFIC_NAME,COMMON_NAME,SPECIES_CODE,CATEGORY,TAXON_ORDER,COM_NAME_CODES,ORDER,"
    """FAMILY_COM_NAME,FAMILY_SCI_NAME,FAMILY_CODE
Pica pica,Magpie,eurmag1,species,20.0,EUMA,Passeriformes,Crows,Corvidae,corvid1
Pica sp.,magpie sp.,magpie1,spuh,21.0,,Passeriformes,Crows,Corvidae,corvid1
Passeriformes sp.,passerine sp.,passer1,spuh,30.0,,Passeriformes,,,
Aves sp.,bird sp.,bird1,spuh,31.0,,,,,
""",
    """Aves sp. | bird sp. | bird1
Passeriformes
  Corvidae
    Pica pica | Magpie | eurmag1
    Pica sp. | magpie sp. | magpie1
  Passeriformes sp. | passerine sp. | passer1
""",
)
EBIRD_DOWNLOAD = (
    """TAXON_ORDER,CATEGORY,SPECIES_CODE,PRIMARY_COM_NAME,SCI_NAME,ORDER1,FAMILY,SPECIES_GROUP
3,species,cangoo,Canada Goose,Branta canadensis,Anseriformes,"Anatidae (Ducks, Geese)",Waterfowl
4,issf,cangoo1,Eastern Goose,Branta [canadensis Group],Anseriformes,"Anatidae (Ducks, Geese)",
9,issf,sprgro1,Spruce Grouse,Canachites [canadensis Group],Galliformes,Phasianidae,Grouse
""",
    """Anseriformes
  Anatidae (Ducks, Geese)
    Canada Goose | Branta canadensis | cangoo
    Eastern Goose | Branta [canadensis Group] | cangoo1
Galliformes
  Phasianidae
    Spruce Grouse | Canachites [canadensis Group] | sprgro1
""",
)
INATURALIST = (
    """user_name,quality_grade,species_guess,scientific_name,common_name,iconic_taxon_name,taxon_id
Ann,research,Magpie,Pica pica,Magpie,Aves,71
Ann,needs_id,crow,Pica pica,Magpie,Aves,71
Bo,casual,,,,,
Bo,research,Oak,Quercus robur,,Plantae,52
""",
    "Aves\n  Pica pica | Magpie\nPlantae\n  Quercus robur\n",
)
INATURALIST_WITH_RANKS = (
    "id,observed_on,scientific_name,common_name,iconic_taxon_name,taxon_kingdom_name,"
    """taxon_genus_name,taxon_species_name
7,2025-05-01,Pica pica,Magpie,Aves,Animalia,Pica,Pica pica
8,2025-05-01,Pica pica fennorum,Northern Magpie,Aves,Animalia,Pica,Pica pica
5,2025-05-02,Pica,Magpies,Aves,Animalia,Pica,
6,2025-05-03,Raja clavata,Thornback,Animalia,Animalia,Raja,Raja clavata
""",
    """Animalia
  Pica | Magpies
    Pica pica | Magpie
      Pica pica fennorum | Northern Magpie
  Raja
    Raja clavata | Thornback
""",
)
BIRDCLEF = (
    """primary_label,inat_taxon_id,scientific_name,common_name,class_name
2291,2291,Bufo bufo,Common Toad,Amphibia
eurmag1,71,Pica pica,Magpie,Aves
""",
    "Amphibia\n  Bufo bufo | Common Toad | 2291\nAves\n  Pica pica | Magpie | eurmag1\n",
)
GBIF_OCCURRENCES = (
    """gbifID,type,class,genus,species,taxonRank,scientificName,countryCode,sex
91,StillImage,Aves,Mareca,Mareca strepera,SPECIES,Mareca strepera (L.),FI,MALE
92,StillImage,Aves,Mareca,Mareca strepera,SPECIES,Anas strepera L.,NA,
95,StillImage,Aves,Pica,,GENUS,Pica Brisson,FI,
94,StillImage,,Esox,Esox lucius,SPECIES,Esox lucius L.,SE,FEMALE
""".replace(",", "\t"),
    """Aves
  Mareca
    Mareca strepera | Mareca strepera (L.) | Anas strepera L.
  Pica | Pica Brisson
Esox
  Esox lucius | Esox lucius L.
""",
)
DARWIN_CORE_TAXA = (
    """taxonID,parentNameUsageID,family,genus,specificEpithet,scientificName,taxonRank
7,3,Corvidae,,,Corvidae,family
8,7,Corvidae,Pica,,Pica,genus
9,8,Corvidae,Pica,pica,Pica pica,species
""",
    "Corvidae\n  Pica\n    pica | Pica pica\n",
)
TABLES = {name: value for name, value in dict(globals()).items() if name.isupper()}


@pytest.mark.parametrize("name", TABLES)
def test_export_gives_its_ranks_and_converts_to_the_same_tree(name):
    text, expected = TABLES[name]
    tree = WordTree.load(write_file("export.csv", text))
    assert str(tree) == expected
    tree.save("export.tree")
    assert WordTree.load("export.tree") == tree


def test_birdclef_recordings_have_no_ranks():
    text = """primary_label,secondary_labels,type,scientific_name,common_name,author,filename
eurmag1,[],['song'],Pica pica,Magpie,Ann,a.ogg
eurmag1,['comrav'],['call'],Pica pica,Magpie,Bo,b.ogg
"""
    with pytest.raises(InputError, match="--columns"):
        WordTree.load(path := write_file("train.csv", text))
    assert str(WordTree.load(path, columns="common_name|primary_label")) == "Magpie | eurmag1\n"
