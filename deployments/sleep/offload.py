"""Takes a torch model's weights out of its device's memory, and puts them back.

The model's objects stay as they are, so a wake repeats none of the loading, packing or checks.
Nothing may compute with the model in between.
"""

import ctypes
import gc
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate

import psutil
import torch

from deployments.executors.weight_memory import WeightMemory
from deployments.files.folders import model_cache
from deployments.sizing.hardware import cpu_count
from deployments.sleep.mapped_weights import MappedRegion, maps_huge_pages

_LEAST_BYTES = 64 << 10
_BLOCK_BYTES = 16 << 20  # copied at a time, by one thread

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class FileOffload:
    """For a CPU, on Linux. The weights wait in files, and return to the same addresses.

    Packed ones are mapped where a file gets huge pages, and all others are read back. The files
    have no names, so they go with the process.
    """

    def __init__(self, held: Callable[[], Iterable[object]]) -> None:
        """`held` lists the model's memory, as the kinds of `Held`."""
        self._held = held
        self._folder = model_cache("sleep")
        self._mapped: list[MappedRegion] = []
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []  # address and size, in the file's order
        self._arrays: list[torch.Tensor] = []  # keeps that memory allocated while it is empty

    def offload(self) -> None:
        """Raises OSError, with the weights intact, if the file cannot be written."""
        held = list(self._held())
        regions = [r for each in held if isinstance(each, WeightMemory) for r in each.regions]
        if not self._mapped and maps_huge_pages(self._folder):
            self._mapped = [MappedRegion(each, self._folder) for each in regions]
        for region in self._mapped:
            region.release()
        for file in (each for each in held if isinstance(each, mmap.mmap)):
            file.madvise(mmap.MADV_DONTNEED)  # its pages come back as they are read
        self._arrays = _large_tensors(held)
        if not self._mapped:
            self._arrays += [
                torch.frombuffer(r, dtype=torch.uint8, count=r.tell()) for r in regions
            ]
        blocks = _writable_blocks(self._arrays)
        # Those of the last sleep keep their places, and are written again only if they differ.
        self._blocks = [*(b for b in self._blocks if b in blocks), *blocks.difference(self._blocks)]
        if not (size_bytes := sum(size for _, size in self._blocks)):
            return
        self._file.truncate(size_bytes)
        os.posix_fallocate(self._file.fileno(), 0, size_bytes)
        with mmap.mmap(self._file.fileno(), size_bytes) as saved:
            start = ctypes.addressof(ctypes.c_char.from_buffer(saved))

            def save(block: tuple[int, int], offset: int) -> None:
                if _libc.memcmp(start + offset, *block):
                    ctypes.memmove(start + offset, *block)
                _libc.madvise(*block, mmap.MADV_DONTNEED)
                _libc.madvise(start + offset, block[1], mmap.MADV_DONTNEED)

            with ThreadPoolExecutor(cpu_count()) as threads:
                list(threads.map(save, self._blocks, self._offsets()))

    def restore(self) -> None:
        def read(block: tuple[int, int], offset: int) -> None:
            address, size = block
            target = (ctypes.c_char * size).from_address(address)
            if os.preadv(self._file.fileno(), [target], offset) != size:
                raise OSError("the file of a sleeping model's weights was cut short")

        with ThreadPoolExecutor(cpu_count()) as threads:
            list(threads.map(MappedRegion.populate, self._mapped))
            list(threads.map(read, self._blocks, self._offsets()))
        self._arrays = []

    def _offsets(self) -> Iterator[int]:
        return accumulate((size for _, size in self._blocks), initial=0)


class HostOffload:
    """For a GPU. The weights wait in pinned RAM, and return to other addresses."""

    def __init__(self, held: Callable[[], Iterable[object]], device_type: str = "cuda") -> None:
        self._held = held
        self._device_type = device_type
        self._host = torch.empty(0, dtype=torch.uint8)
        self._copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def offload(self) -> None:
        tensors = _large_tensors(self._held())
        found = (t.untyped_storage() for t in tensors if t.device.type == self._device_type)
        storages = {s.data_ptr(): s for s in found if s.resizable()}.values()
        self._reserve(sum(storage.nbytes() for storage in storages))
        host, start = self._host.untyped_storage(), 0
        for storage in storages:
            copy = host[start : (start := start + storage.nbytes())]
            self._copies.append((storage, copy.copy_(storage)))
            storage.resize_(0)
        if torch.cuda.is_initialized():
            # transformers loads all weights into one block of torch's allocator, which is given
            # back only when it is empty. cuBLAS's workspace may have settled in a gap there.
            torch._C._cuda_clearCublasWorkspaces()
            gc.collect()
            torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)

    def _reserve(self, size_bytes: int) -> None:
        """Pinned in place, because torch's own pinned allocator rounds up to a power of two."""
        if len(self._host) >= size_bytes:
            return
        self._host = torch.empty(size_bytes, dtype=torch.uint8)
        if self._device_type == "cuda":
            runtime, storage = torch.cuda.cudart(), self._host.untyped_storage()
            torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), size_bytes, 0))
            # Or CUDA would send copies for a later owner of these addresses to the old pages.
            weakref.finalize(self._host, lambda: runtime.cudaHostUnregister(storage.data_ptr()))


def _large_tensors(held: Iterable[object]) -> list[torch.Tensor]:
    """Not those of a library's own kind, which may keep their memory elsewhere."""
    tensors = (each for each in held if isinstance(each, torch.Tensor))
    return [t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and _extent(t)[1]]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and size of its memory, or zeros if that is small or not in one piece."""
    address = size = 0
    if not tensor.is_meta:
        with suppress(NotImplementedError):  # a layout with no storage
            address, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
    return (address, size) if size >= _LEAST_BYTES else (0, 0)


def _writable_blocks(arrays: list[torch.Tensor]) -> set[tuple[int, int]]:
    """Their whole pages, each once. Those of a read-only file are the kernel's to reclaim."""
    maps = psutil.Process().memory_maps(grouped=False)
    read_only = [[int(x, 16) for x in m.addr.split("-")] for m in maps if "w" not in m.perms]
    blocks, done = set(), 0
    for address, size in sorted({_extent(a) for a in arrays if a.is_cpu}):
        if any(low <= address < high for low, high in read_only):
            continue
        start = max(done, address + -address % mmap.PAGESIZE)
        end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
        blocks |= {(at, min(_BLOCK_BYTES, end - at)) for at in range(start, end, _BLOCK_BYTES)}
        done = max(done, end)
    return blocks
