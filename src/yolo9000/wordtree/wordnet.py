"""WordNet, through nltk: which sense a class name means, and what to suggest if it is unclear."""

import re
import warnings
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from yolo9000.downloads import get_cache_directory, is_offline
from yolo9000.errors import InputError

Synset = Any

# WordNet's categories for things that can be photographed.
_OBJECT_LEXNAMES = {
    f"noun.{kind}" for kind in ("animal", "artifact", "body", "food", "object", "plant")
}
_OBJECT_AND_PERSON_LEXNAMES = {*_OBJECT_LEXNAMES, "noun.person"}
# How far a sense must lead in WordNet's tagged texts to be chosen without asking. "Dog" means the
# animal there 42 times to none, which is enough. "Mouse" means the rodent only 14 times to none.
MIN_DECISIVE_COUNT = 20
MIN_DECISIVE_RATIO = 10
MIN_HYPONYM_RATIO = 5  # a parent's sense is chosen if it has this many times more hyponyms


@cache
def load_wordnet() -> Any:
    """nltk's reader of WordNet 3.0.

    If nltk cannot find the data, it is downloaded to the package's cache.
    """
    import nltk
    from nltk.corpus import LazyCorpusLoader, WordNetCorpusReader

    class EnglishReader(WordNetCorpusReader):
        def map_wn(self, *_: object) -> None:
            """Skip the slow mapping between WordNet's versions, which only translations use."""

    directory = str(get_cache_directory() / "nltk_data")
    if directory not in nltk.data.path:
        nltk.data.path.append(directory)
    corpus = LazyCorpusLoader("wordnet", EnglishReader, None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        try:
            corpus.ensure_loaded()
        except LookupError:
            _download_wordnet(directory)
        version = corpus.get_version()
    if version != "3.0":
        raise InputError(f"nltk found WordNet {version}, but wnids need 3.0. Set NLTK_DATA to it.")
    return corpus


def _download_wordnet(directory: str) -> None:
    import nltk

    problem = "YOLO9000_OFFLINE forbids downloading it"
    if not is_offline():
        try:
            nltk.download("wordnet", directory, quiet=True, raise_on_error=True)
            return
        except (ValueError, OSError) as error:
            source = nltk.downloader.Downloader.DEFAULT_URL
            problem = f"its download from {source} failed ({error})"
    raise InputError(
        f"WordNet is not installed, and {problem}. With a network, run `python -m nltk.downloader "
        "wordnet`; or put corpora/wordnet.zip into a directory and name that in NLTK_DATA."
    ) from None


def get_wnid(synset: Synset) -> str:
    """A noun's id as ImageNet writes it, such as n02084071."""
    return f"n{synset.offset():08}"


def get_hypernyms(synset: Synset) -> list[Synset]:
    """A synset's parents. They are sorted, because nltk's order changes with the hash seed."""
    return sorted(synset.hypernyms() + synset.instance_hypernyms(), key=get_wnid)


def is_exact(word: str) -> bool:
    """Whether a word is a wnid or a synset name."""
    return bool(re.fullmatch(r"n\d{8}|.+\.n\.\d+", word.lower()))


def find_senses(word: str) -> list[Synset]:
    """Every noun sense of a word, most frequent first. A wnid or a synset name has just one."""
    from nltk.corpus.reader.wordnet import WordNetError

    corpus, key = load_wordnet(), _normalise_lemma(word)
    if not is_exact(key):
        return list(dict.fromkeys(corpus.synsets(key, "n")))
    try:
        with warnings.catch_warnings(action="ignore"):  # a bad offset warns, and gives None
            if "." in key:
                synset = corpus.synset(key)
            else:
                synset = corpus.synset_from_pos_and_offset("n", int(key[1:]))
    except (WordNetError, ValueError):
        return []
    return [synset] if synset else []


def find_plausible_senses(word: str) -> list[Synset]:
    """A word's most frequent sense, and any other that it could well mean as a class name."""
    senses = find_senses(word)
    if len(senses) < 2:
        return senses
    first, *others = senses
    spelling = load_wordnet().morphy(key := _normalise_lemma(word), "n") or key

    def count_uses(synset: Synset) -> int:
        return sum(lemma.count() for lemma in synset.lemmas() if lemma.name().lower() == spelling)

    if first.lexname() in _OBJECT_AND_PERSON_LEXNAMES and count_uses(first) >= max(
        MIN_DECISIVE_COUNT, MIN_DECISIVE_RATIO * sum(map(count_uses, others))
    ):
        return [first]
    things = [s for s in others if s.lexname() in _OBJECT_LEXNAMES and not s.instance_hypernyms()]
    if first.lexname() in _OBJECT_LEXNAMES:
        # Leave out senses that usually have another name, or that have the same parents.
        things = [
            synset
            for synset in things
            if synset.lemma_names()[0].lower() == spelling
            and get_hypernyms(synset) != get_hypernyms(first)
        ]
    return [first, *things]


def _can_be_photographed(synset: Synset) -> bool:
    """Whether it is a kind of thing or of person, and not an idea or a proper name."""
    if synset.lexname() == "noun.Tops":  # WordNet's broadest words, from "animal" to "state"
        return any(
            above.name() == "physical_entity.n.01" for above in synset.closure(get_hypernyms)
        )
    return synset.lexname() in _OBJECT_AND_PERSON_LEXNAMES and not synset.instance_hypernyms()


def filter_parent_senses(senses: list[Synset]) -> list[Synset]:
    """The senses that suit a parent: duck the bird has many hyponyms, and duck the meat few."""
    counts = {s: len(set(s.closure(type(s).hyponyms))) for s in senses if _can_be_photographed(s)}
    most = max(counts.values(), default=0)
    return [
        s for s, count in counts.items() if (count + 1) * MIN_HYPONYM_RATIO > most + 1
    ] or senses


def describe_sense(synset: Synset) -> str:
    return f"{synset.name()} ({get_wnid(synset)}): {synset.definition()}"


class Suggestions:
    """Advice on a word that WordNet lacks, or has several senses for.

    It suggests a sense that can be photographed and is close to the other `words`. Among birds,
    "bunting" is the finch; on its own it is the cloth, which WordNet lists first.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words

    def format_suggestion(self, label: str, word: str) -> str:
        """A message with the word's problem, and a line for `label` that would solve it."""
        if senses := find_senses(word):
            choices = "".join(f"\n  {describe_sense(synset)}" for synset in senses)
            best = self._find_nearest(_find_photographable_senses(word) or senses)
            return (
                f"{word!r} has several senses. "
                f"Choose one, as in '{label} = {best.name()}':{choices}"
            )
        problem = f"{word!r} is not a noun in WordNet."
        for mark, senses in (
            ("=", self._find_spelling_variants(word)),
            ("<", _find_head_noun_senses(word)),
        ):
            if senses:
                best = self._find_nearest(senses)
                return f"{problem} Try '{label} {mark} {best.name()}' ({best.definition()})."
        return f"{problem} Write '{label} = ANOTHER WORD', or give its parent: '{label} < PARENT'."

    def _find_nearest(self, senses: list[Synset]) -> Synset:
        def compute_shared_depth(sense: Synset) -> int:
            shared = _collect_ancestors(sense) & self._context
            return max((synset.max_depth() for synset in shared), default=0)

        return max(senses, key=compute_shared_depth)

    @cached_property
    def _context(self) -> set[Synset]:
        """The senses of the unambiguous words, and all their ancestors."""
        meanings = (
            _find_photographable_senses(word) if find_senses(word) else _find_head_noun_senses(word)
            for word in self._words
        )
        return {
            above
            for senses in meanings
            if len(senses) == 1
            for above in _collect_ancestors(senses[0])
        }

    def _find_spelling_variants(self, word: str) -> list[Synset]:
        """The word's senses with other spaces or hyphens, as in "red-winged blackbird"."""
        lemma = self._by_letters.get(_extract_letters(word))
        return _find_photographable_senses(lemma) if lemma else []

    @cached_property
    def _by_letters(self) -> dict[str, str]:
        return {_extract_letters(lemma): lemma for lemma in load_wordnet().all_lemma_names("n")}


def _normalise_lemma(word: str) -> str:
    return "_".join(word.lower().split())


def _extract_letters(word: str) -> str:
    return re.sub(r"'s\b|[\W_]", "", word.lower())


def _collect_ancestors(synset: Synset) -> set[Synset]:
    return {above for path in synset.hypernym_paths() for above in path}


def _find_photographable_senses(word: str) -> list[Synset]:
    return list(filter(_can_be_photographed, find_plausible_senses(word)))


def _find_head_noun_senses(name: str) -> list[Synset]:
    """The senses of the longest ending of a name that WordNet has. Brackets are ignored."""
    if is_exact(name):
        return []
    words = re.findall(r"[^\W\d_]+", re.sub(r"\(.*?\)", " ", name))
    for start in range(len(words)):
        if senses := list(filter(_can_be_photographed, find_senses(" ".join(words[start:])))):
            return senses
    return []
