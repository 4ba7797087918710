"""Turns text into the terms that it is found by."""

import re
import threading
import unicodedata

import Stemmer

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# The vowel signs of Indic scripts are marks, which `\w` leaves out.
_LETTER = f"(?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])"
_WORD = re.compile(f"([{_UNSPACED}]+)|({_LETTER}+(?:'{_LETTER}+)?(?:\\+\\+|#(?!\\w))?)")
_ACCENTS = re.compile("[\u0300-\u036f]")
_COMMON = frozenset(
    """a about an and any are as at be been but by can could did do does for from had has have he her him his how
    i if in into is it its me my of on or our she so than that the their them then there these they this to us was
    we were what when where which who whom why will with would you your""".split()  # noqa: SIM905
)

_local = threading.local()


def terms(text: str) -> list[str]:
    return _stem(_words(text))


def query_terms(query: str) -> list[str]:
    """Common words count only in a query that has no others."""
    words = _words(query)
    return list(dict.fromkeys(_stem([word for word in words if word not in _COMMON] or words)))


def _words(text: str) -> list[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.replace("\u2019", "'")))
    words = []
    for run, word in _WORD.findall(unicodedata.normalize("NFC", plain).casefold()):
        # Without spaces to go by, each character and each pair of neighbours is a term.
        words += [*run, *(run[i : i + 2] for i in range(len(run) - 1))] if run else [word]
    return words


def _stem(words: list[str]) -> list[str]:
    # A stemmer keeps state, so each thread has its own.
    if not hasattr(_local, "stemmer"):
        _local.stemmer = Stemmer.Stemmer("english")
    return list(_local.stemmer.stemWords(words))
