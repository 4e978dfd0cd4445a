"""Lets a live request stop a forward pass of background work midway, on a CPU.

Whoever runs the pass offers an Interrupt, and the code that computes looks at it between layers.
Code that never looks just finishes.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OFFERED: ContextVar["Interrupt | None"] = ContextVar("interrupt", default=None)


class Interrupted(Exception):
    """The pass was given up, and has no result."""


class Interrupt:
    """Any thread may set it. It is never cleared."""

    def __init__(self) -> None:
        self.is_heeded = False  # whether a pass has looked at it
        self._flag = ctypes.create_string_buffer(2)
        self._callbacks: list[Callable[[], None]] = []

    @property
    def is_set(self) -> bool:
        return bool(self._flag.value)

    @property
    def address(self) -> int:
        """Of a C string that is empty until it is set, and then has one character."""
        return ctypes.addressof(self._flag)

    def set(self) -> None:
        self._flag.value = b"!"
        for callback in list(self._callbacks):
            callback()

    @contextmanager
    def offered(self) -> Iterator[None]:
        """To the pass that this thread runs in the block."""
        token = _OFFERED.set(self)
        try:
            yield
        finally:
            _OFFERED.reset(token)

    @contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """For a runtime with a switch of its own. It may be called twice, or a moment late."""
        self._callbacks.append(callback)
        try:
            check_interrupt()
            yield
        finally:
            self._callbacks.remove(callback)


def current_interrupt() -> Interrupt | None:
    """That of this thread's pass, if it may be interrupted. The caller is taken to heed it."""
    if interrupt := _OFFERED.get():
        interrupt.is_heeded = True
    return interrupt


def check_interrupt() -> None:
    if (interrupt := current_interrupt()) and interrupt.is_set:
        raise Interrupted
