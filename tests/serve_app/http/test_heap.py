"""Freed memory in the middle of the heap goes back to the system."""

import platform
import subprocess
import sys

import pytest

FRAGMENTING = """
import time, psutil
from concurrent.futures import ThreadPoolExecutor
from serve_app.http import heap

def serve():
    lasting = [b"1" * 50_000 for _ in range(2000)][19::20]
    for _ in range(3):
        len(b"1" * 30_000_000)
    return lasting

rss = lambda: psutil.Process().memory_info().rss
start = rss()
heap._PERIOD_S = 0.01
heap.keep_heap_trimmed()
lasting = ThreadPoolExecutor(1).submit(serve).result()  # Serve's loop has a thread's heap
while rss() - start > 20e6:
    time.sleep(0.01)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="trims glibc's heap")
def test_a_fragmented_heap_is_trimmed():
    subprocess.run([sys.executable, "-c", FRAGMENTING], check=True, timeout=60)
