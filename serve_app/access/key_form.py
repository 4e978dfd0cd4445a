"""What an API key looks like: random text, which prose, headings and placeholders are not.

This tells a key from a stray line. It does not judge how hard the key is to guess.
"""

import re

MIN_CHARS = 12
MAX_CHARS = 1024
_MIN_RANDOM_CHARS = 4  # different ones

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PADDED_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/]{22,}==?")
_STRETCH = re.compile(r"[A-Za-z0-9]{6,}")
_HEX = re.compile(r"[0-9a-f]{10,}|[0-9A-F]{10,}")
_LETTERS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # a word or an acronym, if it reads as one
# It has a vowel, and no more consonants in a row than English has.
_WORD = re.compile(r"(?=.*[aeiouy])(?![^aeiouy]{5}|.*[^aeiouy]{6}|.*q[^ul])..+", re.IGNORECASE)
_DIGITS = re.compile(r"[0-9]+")
_PLACEHOLDER_SIGNS = ("...", "***", "://", "${", "{{")
_MAX_NUMBER_DIGITS = 14  # a date with a time


def why_no_key(text: str) -> str | None:
    """None if `text` can be a key. The answer never quotes it."""
    if not (text.isascii() and text.isprintable()) or " " in text:
        return "a key is printable ASCII with no space, in a file saved as UTF-8"
    if not MIN_CHARS <= len(text) <= MAX_CHARS:
        return f"a key has {MIN_CHARS} to {MAX_CHARS} characters"
    stretches = _STRETCH.findall(_UUID.sub(lambda uuid: uuid[0].replace("-", ""), text))
    is_base64 = len(text) % 4 == 0 and _PADDED_BASE64.fullmatch(text)
    random = set(text if is_base64 else "".join(map(_random_part, stretches)))
    if len(random) < _MIN_RANDOM_CHARS or any(sign in text for sign in _PLACEHOLDER_SIGNS):
        return "it reads as words or a placeholder; make a key with `openssl rand -hex 24`"
    return None


def _random_part(stretch: str) -> str:
    """What is left of letters and digits without their words and a closing number."""
    if stretch.isdigit():
        return stretch if len(stretch) > _MAX_NUMBER_DIGITS else ""
    letters = stretch.rstrip("0123456789")
    runs = len(_LETTERS.findall(stretch)) + len(_DIGITS.findall(stretch))
    is_choppy = runs >= max(6, len(stretch) / 3) or len(_DIGITS.findall(letters)) > 1
    if is_choppy or _HEX.fullmatch(stretch):
        return stretch
    return _LETTERS.sub(lambda run: "" if _WORD.fullmatch(run[0]) else run[0], letters)
