"""Turns text into the terms that it is found by."""

import functools
import re
import threading
import unicodedata
from collections import Counter, defaultdict

import Stemmer

from mcp_audit_proxy.plugin import ProxyError

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# The vowel signs of Indic scripts are marks, which `\w` leaves out.
_LETTERS = f"(?:[a-z]++|[^\\W_{_UNSPACED}]++|[\u0900-\u0963\u0966-\u0dff])++"
_WORD = re.compile(f"([{_UNSPACED}]+)|({_LETTERS}(?:'{_LETTERS})?(?:\\+\\+|#(?!\\w))?)")
# With the vowel points of Hebrew and Arabic.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0610-\u061a\u064b-\u065f\u0670]")
# The word in "l'ascenseur" and in "postgres16".
_WITHIN = re.compile(r"(?:\w{1,4}'(?=\w{3})(\w+)|([^\W\d]{3,})\d+)")
_CAPITALISED = re.compile(r"(?<=[\w,] )[A-Z][A-Za-z]+")
_OTHER_FORM = 0.5
_COMMON = frozenset(
    """a about an and any are as at be been but by can could did do does for from had has have he her him his how
    i if in into is it its me my of on or our she so than that the their them then there these they this to us was
    we were what when where which who whom why will with would you your""".split()  # noqa: SIM905
)

# English words whose forms no stemmer joins.
_IRREGULAR = """
    arise/arose/arisen become/became begin/began/begun bite/bitten blow/blew/blown break/broke/broken bring/brought
    build/built buy/bought catch/caught child/children choose/chose/chosen come/came deal/dealt dig/dug
    draw/drew/drawn drink/drank/drunk drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed feel/felt
    fight/fought find/found fly/flew/flown foot/feet forget/forgot/forgotten freeze/froze/frozen get/got/gotten
    give/gave/given go/went/gone grow/grew/grown hang/hung hear/heard hide/hid/hidden hold/held keep/kept
    know/knew/known lead/led leave/left lend/lent lose/lost make/made man/men mean/meant meet/met mouse/mice
    pay/paid person/people ride/rode/ridden run/ran say/said see/saw/seen seek/sought sell/sold send/sent
    shake/shook/shaken shoot/shot show/shown sing/sang/sung sit/sat sleep/slept speak/spoke/spoken spend/spent
    stand/stood steal/stole/stolen swim/swam/swum take/took/taken teach/taught tell/told think/thought
    throw/threw/thrown tooth/teeth understand/understood wake/woke/woken wear/wore/worn win/won woman/women
    write/wrote/written
"""

_local = threading.local()


def checked_language(language: str) -> None:
    if language not in Stemmer.algorithms():
        raise ProxyError(f'"memory.language" cannot be "{language}"', f"choose from {', '.join(Stemmer.algorithms())}")


def terms(text: str, language: str) -> Counter[str]:
    """No word spans a space, so what stands between two is read once, however often it comes."""
    by_count = defaultdict(list)
    for piece, count in Counter(text.split()).items():
        by_count[count].append(piece)
    counts: Counter[str] = Counter()
    for count, pieces in by_count.items():
        found = words(" ".join(pieces))
        within = [inner[1] or inner[2] for word in found if not word.isalpha() and (inner := _WITHIN.fullmatch(word))]
        counts.update(_stem(found + within, language) * count)
    return counts


def query_terms(query: str, language: str) -> list[dict[str, float]]:
    """For each word, the terms that count as it, and for how much."""
    # Common words count as names, such as Will and US, and in a query that has no others.
    found, common = words(query), _COMMON - {name.lower() for name in _CAPITALISED.findall(query)}
    wanted = [word for word in found if word not in common] or found
    # What was stored before `language` was set has English stems.
    stems = dict(zip(_stem(wanted, language), _stem(wanted, "english"), strict=True))
    return [
        dict.fromkeys(_forms().get(english, ()), _OTHER_FORM) | {own: 1, english: 1} for own, english in stems.items()
    ]


def words(text: str) -> list[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.replace("\u2019", "'")))
    found: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFC", plain).casefold()):
        found += _pieces(run) if run else (word,)
    return found


def _pieces(run: str) -> list[str]:
    """Without spaces to go by, each character and each pair of neighbours is a term."""
    return [*run, *(run[i : i + 2] for i in range(len(run) - 1))]


@functools.cache
def _forms() -> dict[str, frozenset[str]]:
    groups = [frozenset(_stem(group.split("/"), "english")) for group in _IRREGULAR.split()]
    return {stem: group for group in groups for stem in group}


def _stem(found: list[str], language: str) -> list[str]:
    # A stemmer keeps state, so each thread has its own.
    if not (stemmer := _local.__dict__.get(language)):
        stemmer = _local.__dict__[language] = Stemmer.Stemmer(language)
    return list(stemmer.stemWords(found))
