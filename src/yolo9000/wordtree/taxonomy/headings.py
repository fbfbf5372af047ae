"""What a taxonomy table's heading says about its column."""

import re
from enum import Enum, auto
from typing import NamedTuple

from yolo9000.csv_files import normalise_header

RANKS = [
    prefix + rank
    for rank in "domain kingdom phylum class order family tribe genus species".split()  # noqa: SIM905
    for prefix in ("super", "", "sub", "infra", "parv")
] + ["variety", "breed"]
GENUS, SPECIES = RANKS.index("genus"), RANKS.index("species")


class Role(Enum):
    RANK = auto()  # a biological rank
    LEVEL = auto()  # any other level of a hierarchy, such as `category` or `level 2`
    SCIENTIFIC_NAME = auto()
    COMMON_NAME = auto()
    NAME = auto()
    CODE = auto()  # a species code, by which datasets often name their classes
    ALIAS = auto()
    PARENT = auto()
    CHILD = auto()
    ROW_RANK = auto()  # states the rank of each row's taxon
    ID = auto()
    METADATA = auto()
    UNKNOWN = auto()


class Heading(NamedTuple):
    """A heading, parsed.

    Attributes:
        word: The text in lower case, without spaces or punctuation.
        rank: For `Role.RANK`, the index into `RANKS`; otherwise -1.
        is_substitute: Whether another column of that rank is preferred to this one.
    """

    word: str
    role: Role
    rank: int = -1
    is_substitute: bool = False


ICONIC_TAXON = "iconictaxonname"  # iNaturalist's broad group: a class, a phylum or a kingdom
_SCIENTIFIC, _COMMON = "sci|scientific|latin", "com|common|english|vernacular"
_RANK = re.compile(
    rf"(?P<before>taxon|{_COMMON})?({_SCIENTIFIC})?(?P<rank>{'|'.join(RANKS)})"
    rf"({_SCIENTIFIC}|(?P<after>{_COMMON}))?(name)?"
)
_SUBSTITUTES = {
    "order1": "order",  # eBird
    "specificepithet": "species",  # Darwin Core
    "infraspecificepithet": "subspecies",
    ICONIC_TAXON: "class",
}
# Patterns for a whole `Heading.word`. The first match gives the role.
_ROLES = {
    Role.SCIENTIFIC_NAME: rf"({_SCIENTIFIC}|canonical|taxon|binomial)names?|scientific|binomial",
    Role.COMMON_NAME: rf"(primary|preferred)?({_COMMON})names?"
    rf"|(species({_COMMON})|({_COMMON})species)(name)?",
    Role.NAME: r"(display)?names?|labels?|labelname",
    Role.CODE: r"primarylabel|(species|ebird)code",
    Role.ALIAS: r"alias(es)?|synonyms?",
    Role.PARENT: r"(parent|broader|hypernym|isa|kindof)(class|category|label|node|tax|taxon|term)?"
    r"(name|nameusage)?(id|key|code)?",
    Role.CHILD: r"(child|narrower|hyponym)(class|category|label|node|taxon|term)?(name)?",
    Role.LEVEL: r"((level|lvl|l|rank|tier|depth|class|category|group)\d+"
    r"|(super|sub|main|top|coarse|mid|fine|leaf|root|grandparent)+"
    r"(class|category|group|type|label|level)?|category|group|type|kind|item|object|taxon"
    r"|division|section|department|product|brand|make|model)(name)?",
    Role.ROW_RANK: r"(taxon)?rank",
    Role.ID: r"(class|category|label|node|tax|taxon|child|wn|uu)?(id|code|key)",
}
# Patterns for the last word of a heading, so that `user_id` is an id and `liquid` is not.
_LAST_WORD_ROLES = {
    Role.ID: r"ids?|codes?|key",
    Role.METADATA: r"notes?|comments?|remarks?|description|url|link|author(ity|ship)?|observer"
    r"|user|login|date|time|count|images|photos|filename|licen[cs]e|split|no|number|index",
}


def parse_heading(text: str) -> Heading:
    text = re.sub(r"^\w+:(?=\w)", "", text)  # a namespace, as in `dwc:family`
    (word,) = normalise_header([text])
    if word in _SUBSTITUTES:
        return Heading(word, Role.RANK, RANKS.index(_SUBSTITUTES[word]), is_substitute=True)
    for role, pattern in _ROLES.items():
        if re.fullmatch(pattern, word):
            return Heading(word, role)
    if match := _RANK.fullmatch(word):
        is_substitute = bool(match["before"] or match["after"])
        return Heading(word, Role.RANK, RANKS.index(match["rank"]), is_substitute)
    last_word = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", text.rstrip(".:) "))[-1].lower()
    roles = (role for role, pattern in _LAST_WORD_ROLES.items() if re.fullmatch(pattern, last_word))
    return Heading(word, next(roles, Role.UNKNOWN))


def count_headings(row: list[str]) -> int:
    """The number of cells that are recognised as headings, apart from those of metadata."""
    return sum(parse_heading(cell).role not in (Role.METADATA, Role.UNKNOWN) for cell in row)
