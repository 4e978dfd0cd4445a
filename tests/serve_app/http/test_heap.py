"""Freed memory in the middle of the heap goes back to the system."""

import platform
import subprocess
import sys

import pytest

FRAGMENTING = """
import time, psutil
from serve_app.http import heap

rss = lambda: psutil.Process().memory_info().rss
start = rss()
lasting = [b"1" * 50_000 for _ in range(2000)][9::10]
assert rss() - start > 80e6
heap._PERIOD_S = 0.01
heap.keep_heap_trimmed()
while rss() - start > 30e6:
    time.sleep(0.01)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="trims glibc's heap")
def test_a_fragmented_heap_is_trimmed():
    subprocess.run([sys.executable, "-c", FRAGMENTING], check=True, timeout=60)
