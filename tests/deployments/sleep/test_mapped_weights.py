"""Packed weights become a map of a file, where that keeps them in huge pages."""

import re
from pathlib import Path

from deployments.executors.weight_memory import WeightMemory
from deployments.sleep.mapped_weights import MappedRegion, maps_huge_pages

WEIGHTS = bytes(range(256)) * 2**16


def huge_file_pages_kb():
    return int(re.search(r"FilePmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def test_the_probe_foretells_what_real_weights_get(tmp_path):
    memory = WeightMemory()
    (weights := memory.take(len(WEIGHTS)))[:] = WEIGHTS
    foretold, before_kb = maps_huge_pages(tmp_path), huge_file_pages_kb()
    region = MappedRegion(memory.regions[0], tmp_path)
    region.release()
    region.populate()
    assert weights == WEIGHTS
    assert foretold == (huge_file_pages_kb() > before_kb)
