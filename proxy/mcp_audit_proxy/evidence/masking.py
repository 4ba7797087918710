"""Hides what looks like a credential from a screen. The record keeps it, and `--reveal` shows it."""

import functools
import re

MASK = "[masked]"

_NAME = (
    r"(?:pass(?:word|wd|phrase)|secret|(?<!progress)(?<!page)(?<!page_)token|credentials?|cookie|authorization"
    r"|(?:api|access|private|secret|signing)[-_ ]?key)"
)
# The start of a word in JSON text, where a line begins after the letter of an escape.
_START = r"(?:(?<=\\[nrt])|(?<![\w\\-]))"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # A member of a JSON object, of one inside a string, and an assignment in a command or URL.
        rf'(?i)({_NAME}"\s*:\s*")(?:[^"\\]++|\\.)++',
        rf'(?i)({_NAME}\\"\s*:\s*\\")(?:[^"\\]++|\\[^"])++',
        rf'(?i)({_NAME}(?:=|: )\\")(?:[^"\\]++|\\[^"n])++',
        rf'(?i)({_NAME}(?:=|: |\\{{3,}}"\s*:\s*)\\{{3,}}")[^"\\]++',
        rf"""(?i)({_NAME}(?:=|: )(?:\\"|')?)(?!\[masked)(?:(?:Bearer|Basic) )?[^\s"'\\&,;]++""",
        rf"({_START}(?:Bearer|Basic) )[\w.~+/=-]{{12,}}",
        r'(://[^\s/:@"\\]{0,256}+:)[^\s/@"\\]{1,256}+(?=@)',
        r'(-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----)(?:[^"\\-]++|\\[^"])++',
        f"(){_START}"
        r"(?:mcpa_|sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_|npm_|AIza)[\w-]{16,}",
        rf"(){_START}(?:AKIA|ASIA)[A-Z0-9]{{16}}\b",
        rf"(){_START}eyJ[\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*+",
    )
]


class _Facts:
    """Masks the values of a fact whose predicate names a credential, in whatever order its members come."""

    def __init__(self, quote: str, inside: str) -> None:
        text = f"{quote}(?:{inside})*+(?:{quote})?+"
        value = rf'{text}|-?\d[\d.eE+-]*+|\[(?:{text}|[^\[\]"\\]++)++\]'
        self._masked = f"{quote}{MASK}{quote}".replace("\\\\", "\\")
        self._named = re.compile(rf"(?i){quote}predicate{quote}\s*:\s*{quote}[\w .:-]{{0,64}}?{_NAME}{quote}")
        self._between_braces = re.compile(rf'(?:{text}|[^{{}}"\\]++|\\[^"])++')
        self._part = re.compile(rf'({quote}(?:value|current|retired){quote}\s*:\s*)(?:{value})|{text}|\\[^"]')

    def mask(self, text: str) -> str:
        return self._between_braces.sub(self._members, text) if self._named.search(text) else text

    def _members(self, members: re.Match[str]) -> str:
        if not self._named.search(members[0]):
            return members[0]
        return self._part.sub(lambda part: part[1] + self._masked if part[1] else part[0], members[0])


# In JSON, and in JSON that is inside a string.
_FACTS = [_Facts('"', r'[^"\\]++|\\.'), _Facts(r'\\"', r'[^"\\]++|\\\\(?:\\.|[^"\\])')]
_QUOTED = re.compile(rf'(?i)({_NAME}(?:=|: )")(?:[^"\\\n]++|\\.?)++')
_NUMBER = re.compile(r'(?i)((?:pass(?:word|wd|code)|secret)"\s*:\s*)\d++(?=\s*[,}])')


# Masking must see the whole of a credential that begins within the part shown.
BEYOND = 4000


def mask_start(text: str, length: int) -> str:
    """The first `length` characters of any text, masked, in a time that does not depend on the rest."""
    # In JSON such a quotation mark ends a string, so `mask` cannot take it to begin a value.
    return mask(_QUOTED.sub(rf"\1{MASK}", text[: length + BEYOND]))[:length]


@functools.lru_cache(maxsize=4096)
def mask_name(text: str) -> str:
    """For short texts that come up again and again."""
    return mask(text)


def mask(text: str) -> str:
    """JSON text stays JSON text."""
    for facts in _FACTS:
        text = facts.mask(text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return _NUMBER.sub(rf'\1"{MASK}"', text)
