"""Reads API keys as people write them: `KEY` or `NAME: KEY` on each line.

A line may also have a comment after it, quotes around a key, or several keys between commas. A key
can itself hold those signs, so the whole line counts as a key too. No message quotes a line.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

_NAME = r"""["']?(\w[\w.@-]*)["']?"""
_NAMED = re.compile(_NAME + r"\s*:(\s*)(.*)")
_ENTRY = re.compile(r"""\s*(?:(["'])(?P<quoted>.*?)\1\s*(?:,|$)|(?P<bare>[^,]+))""")
_COMMENT = re.compile(r"\s+#.*")


@dataclass
class Keys:
    names: dict[str, str] = field(default_factory=dict)  # by key; "" if it has none
    doubts: list[str] = field(default_factory=list)  # lines that may not mean what was intended

    def add(self, key: str, name: str, where: str) -> None:
        if name and self.names.get(key) not in (None, "", name):
            raise ValueError(f"{where} gives a second name to a key of '{self.names[key]}'")
        self.names[key] = name or self.names.get(key, "")

    def read_variable(self, text: str, variable: str) -> None:
        """Entries between commas or spaces."""
        for name, key in re.findall(rf"(?:{_NAME}: +)?([^\s,]+)", text):
            self.add(key, name, variable)

    def read_file(self, text: str, clients: Collection[str]) -> None:
        """`clients` are the names that the config gives limits to. Raises ValueError."""
        lines = [
            (f"line {number}", line)
            for number, line in enumerate(map(str.strip, text.splitlines()), 1)
            if line and not line.startswith("#")
        ]
        if not lines:
            raise ValueError("it holds no key")
        for where, line in lines:
            name, rest = self._split_name(_COMMENT.sub("", line), clients, where)
            keys = list(_split_keys(rest))
            if name and not keys:
                raise ValueError(f"{where} has a name and no key")
            if len(keys) > 1:
                self.doubts.append(f"{where} is read as {len(keys)} keys")
            if any(len(key.split()) > 1 for key in keys):
                self.doubts.append(f"{where} is read as one key with a space in it")
            for key in (*keys, line):
                self.add(key, name, where)

    def _split_name(self, entry: str, clients: Collection[str], where: str) -> tuple[str, str]:
        if not (match := _NAMED.fullmatch(entry)):
            return "", entry
        name, space, rest = match.groups()
        if space or name in clients:
            return name, rest
        self.doubts.append(f"{where} is read as a key with no name; a name is followed by ': '")
        return "", entry


def _split_keys(text: str) -> Iterator[str]:
    for entry in _ENTRY.finditer(text):
        if key := (entry["bare"] or "").strip() or entry["quoted"]:
            yield key
