"""Reads API keys from a file or a variable: `KEY` or `NAME: KEY`, with commas between several.

A line is taken whole or not at all. No message quotes a line, since it may hold a key.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from serve_app.access.key_form import why_no_key

_NAME = r"\w[\w.@-]*"
_LABEL = re.compile(rf"""(["']?)(?P<name>{_NAME})\1\s*:(?P<space>\s*)""")
_VALUE = re.compile(r"""(?:(["'])(?P<quoted>.*?)\1(?![^\s,])|(?P<bare>[^\s,]+))[\s,]*""")
_BARE_KEY = re.compile(r"[\w.~+/:-]+=*")
_MENTION = re.compile(rf"""[\s#"']*({_NAME})""")


@dataclass(frozen=True)
class Entry:
    key: str = field(repr=False)
    name: str  # "" if it has none
    where: str


class Keys:
    """`clients` are the names in the config's `clients`."""

    def __init__(self, clients: Collection[str] = ()) -> None:
        self.entries: list[Entry] = []
        self.refusals: dict[str, str] = {}  # why, by line
        self.doubts: list[str] = []  # lines that are taken, and may not mean what was intended
        self.mentioned: set[str] = set()  # the first word of each line that grants nothing
        self._clients = clients

    @property
    def names(self) -> dict[str, str]:
        """By key. A key that is listed with a name and without one has the name."""
        return {each.key: each.name for each in sorted(self.entries, key=lambda e: bool(e.name))}

    def read(self, text: str, source: str) -> None:
        heading_indent: int | None = None
        for number, line in enumerate(text.split("\n"), 1):
            where, content = f"line {number} of {source}", line.strip()
            indent = len(line) - len(line.lstrip())
            if content.startswith("#") or not content:
                self._mention(content)
                continue
            try:
                # As in YAML, these keys are meant for the name above. They would have no limits.
                if heading_indent is not None and indent > heading_indent:
                    raise ValueError("write the name on the same line, as `NAME: KEY`")
                label = _LABEL.match(content)
                is_heading = label and content[label.end() :][:1] in ("", "#")
                heading_indent = indent if is_heading else None
                self.entries += list(self._entries(content, where))
            except ValueError as error:
                self.refusals[where] = str(error)
                self._mention(content)

    def refuse_slips(self, limited_before: Mapping[str, str]) -> None:
        """Drop the lines on which a slip would free a key of its client's limits.

        `limited_before` has the keys that were last seen under a name in `clients`.
        """
        named = self.names
        names_of: dict[str, set[str]] = defaultdict(set)
        for entry in self.entries:
            names_of[entry.key] |= {entry.name} - {""}
        keyless = set(self._clients) - set(named.values())
        for entry in self.entries:
            name, before = named[entry.key], limited_before.get(entry.key)
            before = before if before in self._clients else None
            if len(names_of[entry.key]) > 1:
                self.refusals[entry.where] = "its key is also listed under another name"
            elif name not in self._clients and (meant := before or _misspelt(name, keyless)):
                self.refusals[entry.where] = (
                    f"its key would lose the limits of client '{meant}'; "
                    "give it that name, or add its own to `clients`"
                )
        self.entries = [entry for entry in self.entries if entry.where not in self.refusals]

    def _entries(self, line: str, where: str) -> Iterator[Entry]:
        name, at = "", 0
        while at < len(line) and not _is_comment(line, at):
            if label := _LABEL.match(line, at):
                if label["space"] or label["name"] in self._clients or label.end() == len(line):
                    name, at = label["name"], label.end()
                else:
                    self.doubts.append(f"{where} has a key with a colon; a name needs ': '")
            if not (value := _VALUE.match(line, at)) or _is_comment(line, at):
                raise ValueError("a key is missing")
            key = value["bare"] or value["quoted"]
            if why := why_no_key(key):
                raise ValueError(why)
            if value["bare"] and not _BARE_KEY.fullmatch(key):
                raise ValueError("quote a key that has signs other than - _ . ~ + / : and a last =")
            yield Entry(key, name, where)
            at = value.end()

    def _mention(self, line: str) -> None:
        if word := _MENTION.match(line):
            self.mentioned.add(word[1])


def _is_comment(line: str, at: int) -> bool:
    return line[at] == "#" and line[at - 1].isspace()


def _misspelt(name: str, meant: Collection[str]) -> str | None:
    """The one that differs only in case, in the order of its letters, or by a dropped letter."""
    for other in meant:
        ours, theirs = name.lower(), other.lower()
        if re.sub(r"\D", "", ours) == re.sub(r"\D", "", theirs):  # team1 is not team2
            is_close = difflib.SequenceMatcher(None, ours, theirs).ratio() > 0.88
            if sorted(ours) == sorted(theirs) or (is_close and len(ours) != len(theirs)):
                return other
    return None
