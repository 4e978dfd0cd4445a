"""A radix tree of the tokens that the runner's slots hold, with a root for each namespace.

A node is a run of KV cells, so the tree's size is the memory in use: a prefix that slots share
through a fork is one path, and equal tokens that were computed twice are two. A slot is running,
which pins its path, or idle, and then only keeps a prefix until it is evicted.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


@dataclass(eq=False, slots=True, weakref_slot=True)
class _Node:
    parent: "_Node | None" = None
    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int64))
    start: int = 0  # the position of its first token
    slots: set[int] = field(default_factory=set)  # that hold all of it
    running: set[int] = field(default_factory=set)  # among those
    children: "dict[int, list[_Node]]" = field(default_factory=dict)  # by their first token

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> "Iterator[_Node]":
        """This node and those above it, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def siblings(self) -> "list[_Node]":
        """The parent's children that start as this one does."""
        assert self.parent
        return self.parent.children.setdefault(int(self.tokens[0]), [])


@dataclass(frozen=True)
class Match:
    slot: int = -1
    length: int = 0  # how many of the tokens can be taken from the slot
    pinned: int = 0  # how many of those a running slot holds
    whole: bool = False  # the slot is idle, and holds nothing more
    common: int = 0  # the longest prefix in any slot, usable or not


class PrefixCache:
    def __init__(self) -> None:
        self.tokens = 0
        self.pinned_tokens = 0
        self.idle: dict[int, None] = {}  # slots, least recently used first
        # A root lasts while a slot leads to it, since namespaces come and go with adapters.
        self._roots: WeakValueDictionary[str, _Node] = WeakValueDictionary()
        self._leaves: dict[int, _Node] = {}  # by slot: the node at which it ends

    def match(self, namespace: str, tokens: Tokens, whole_only: bool = False) -> Match:
        """The slot with the longest prefix of `tokens`; with `whole_only`, one that ends there."""
        best, common = Match(), 0
        stack = [(self._roots.get(namespace, _Node()), 0)]
        while stack:
            parent, pinned_above = stack.pop()
            if parent.end == len(tokens):
                continue
            for node in parent.children.get(int(tokens[parent.end]), ()):
                length = node.start + common_length(node.tokens, tokens[node.start :])
                pinned = length if node.running else pinned_above
                common = max(common, length)
                ending = None
                if length == node.end:
                    stack.append((node, pinned))
                    ending = self._idle_slot_ending_at(node)
                if ending is not None:
                    found = Match(ending, length, pinned, whole=True)
                elif whole_only:
                    continue
                else:
                    found = Match(next(iter(node.running or node.slots)), length, pinned)
                best = max(best, found, key=lambda each: (each.length, each.pinned, each.whole))
        return Match(best.slot, best.length, best.pinned, best.whole, common)

    def length(self, slot: int) -> int:
        return self._leaves[slot].end

    def open(self, slot: int, namespace: str | None) -> None:
        """An empty slot starts running. With no namespace, nothing will match it."""
        root = _Node()
        self._leaves[slot] = root if namespace is None else self._roots.setdefault(namespace, root)

    def share(self, source: int, target: int, length: int) -> None:
        """An empty slot starts running on the first `length` cells of another."""
        leaf = self._leaves[target] = self._split(source, length)
        for node in leaf.path():
            node.slots.add(target)
        self._pin(target)

    def resume(self, slot: int, length: int) -> None:
        """An idle slot starts running again, on its first `length` tokens."""
        del self.idle[slot]
        self._truncate(slot, self._split(slot, length))
        self._pin(slot)

    def extend(self, slot: int, tokens: Tokens) -> None:
        """Append to a running slot."""
        if not len(tokens):
            return
        leaf = self._leaves[slot]
        if len(leaf.slots) == 1:
            leaf.tokens = np.concatenate([leaf.tokens, tokens])
        else:
            node = self._leaves[slot] = _Node(leaf, tokens, leaf.end, {slot}, {slot})
            node.siblings().append(node)
        self.tokens += len(tokens)
        self.pinned_tokens += len(tokens)

    def release(self, slot: int) -> None:
        """A slot becomes the most recently used of the idle ones."""
        for node in self._leaves[slot].path():
            if slot in node.running:
                node.running.remove(slot)
                self.pinned_tokens -= 0 if node.running else len(node.tokens)
        self.idle.pop(slot, None)
        self.idle[slot] = None

    def drop(self, slot: int) -> None:
        """Forget a running or idle slot."""
        self.release(slot)
        self._truncate(slot, _Node())
        del self.idle[slot], self._leaves[slot]

    def _idle_slot_ending_at(self, node: _Node) -> int | None:
        return next((s for s in node.slots - node.running if self._leaves[s] is node), None)

    def _pin(self, slot: int) -> None:
        for node in self._leaves[slot].path():
            self.pinned_tokens += 0 if node.running else len(node.tokens)
            node.running.add(slot)

    def _truncate(self, slot: int, leaf: _Node) -> None:
        for node in self._leaves[slot].path():
            if node is leaf:
                break
            node.slots.remove(slot)
            if not node.slots:
                assert node.parent
                self.tokens -= len(node.tokens)
                (siblings := node.siblings()).remove(node)
                if not siblings:
                    del node.parent.children[int(node.tokens[0])]
        self._leaves[slot] = leaf

    def _split(self, slot: int, length: int) -> _Node:
        """The node of the slot's path that ends at `length`, made by a cut if there is none."""
        node = next(each for each in self._leaves[slot].path() if each.start < length)
        if node.end == length:
            return node
        cut, siblings = length - node.start, node.siblings()
        head = _Node(node.parent, node.tokens[:cut], node.start, {*node.slots}, {*node.running})
        siblings[siblings.index(node)] = head
        node.parent, node.tokens, node.start = head, node.tokens[cut:], length
        node.siblings().append(node)
        return head


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return at if length and differs[at := int(differs.argmax())] else length
