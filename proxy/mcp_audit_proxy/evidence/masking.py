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


def _fact_pattern(quote: str, inside: str) -> re.Pattern[str]:
    """The values of a fact whose predicate names a credential."""
    text = f"{quote}(?:{inside})*+(?:{quote})?+"
    named = rf'{quote}predicate{quote}\s*:\s*{quote}\w{{0,64}}?{_NAME}{quote}(?:,\s*"single":\s*\w++)?'
    values = rf"\s*,\s*{quote}(?:value|current|retired){quote}\s*:\s*(?:{text}|\[(?:{text}|[\s,\d]++)*+\])"
    return re.compile(f"(?i)({named})((?:{values})++)")


# In JSON, and in JSON that is inside a string.
_FACTS = {
    _fact_pattern(quote, inside): re.compile(rf"({quote}\w++{quote}\s*:)|({quote})(?:{inside})*+(?:{quote})?")
    for quote, inside in (('"', r'[^"\\]++|\\.'), (r'\\"', r'[^"\\]++|\\\\(?:\\.|[^"\\])'))
}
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


def _mask_values(strings: re.Pattern[str], fact: re.Match[str]) -> str:
    return fact[1] + strings.sub(lambda found: found[1] or f"{found[2]}{MASK}{found[2]}", fact[2])


def mask(text: str) -> str:
    """JSON text stays JSON text."""
    for pattern, strings in _FACTS.items():
        text = pattern.sub(functools.partial(_mask_values, strings), text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return _NUMBER.sub(rf'\1"{MASK}"', text)
