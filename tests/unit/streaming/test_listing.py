"""Listing a stream's files on quick and slow disks."""

import contextlib
import threading
import time

from agnostic_data.sources.finding import source_file
from agnostic_data.streaming import listing
from helpers import write_jsonl


def test_a_slow_disk_is_read_on_threads_and_gives_the_same_listing(tmp_path, monkeypatch):
    files = [source_file(str(write_jsonl(tmp_path / f"{n}.jsonl", [{"text": f"{n:02}"}]))) for n in range(40)]
    quick, opened, threads = listing.list_source(files), listing.opened, set()

    @contextlib.contextmanager
    def opened_slowly(*arguments, **options):
        threads.add(threading.current_thread())
        time.sleep(0.02)
        with opened(*arguments, **options) as stream:
            yield stream

    monkeypatch.setattr(listing, "opened", opened_slowly)
    assert listing.list_source(files) == quick
    assert len(threads) > 2 and len({file.sample for file in quick}) == 40
