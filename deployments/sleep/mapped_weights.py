"""Backs packed weights with a file in place, so that neither a sleep nor a wake copies them."""

import ctypes
import mmap
import os
import re
import tempfile
from functools import cache
from pathlib import Path

_HUGE_PAGE_BYTES = 2 << 20
_PROBE_BYTES = 4 * _HUGE_PAGE_BYTES
# Linux's values, which Python's mmap module lacks.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p


class MappedRegion:
    """The used part of a region, at the same address, as a read-only map of an unnamed file."""

    def __init__(self, region: mmap.mmap, folder: Path) -> None:
        self._region, self._size_bytes = region, region.tell()
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        offset = address % _HUGE_PAGE_BYTES  # a huge page is aligned in memory and in the file
        with tempfile.TemporaryFile(dir=folder) as file:
            file.seek(offset)
            file.write(memoryview(region)[: self._size_bytes])
            file.flush()
            how = mmap.PROT_READ, mmap.MAP_PRIVATE | _MAP_FIXED
            if _libc.mmap(address, self._size_bytes, *how, file.fileno(), offset) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        region.madvise(mmap.MADV_HUGEPAGE)

    def release(self) -> None:
        self._region.madvise(mmap.MADV_DONTNEED)

    def populate(self) -> None:
        self._region.madvise(_MADV_POPULATE_READ, 0, self._size_bytes)


@cache
def maps_huge_pages(folder: Path) -> bool:
    """Whether this kernel and file system do. Without them, a mapped model would be slower."""
    with mmap.mmap(-1, _PROBE_BYTES, flags=mmap.MAP_PRIVATE) as probe:
        probe.write(bytes(_PROBE_BYTES))  # a file written from untouched pages gets small ones
        try:
            before_kb = _huge_file_pages_kb()
            MappedRegion(probe, folder).populate()
        except OSError:
            return False
        return _huge_file_pages_kb() > before_kb


def _huge_file_pages_kb() -> int:
    sizes = re.findall(r"FilePmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return sum(map(int, sizes))
