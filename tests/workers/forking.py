"""Fork in the middle of some work, and print what the child and the parent then get. Each ends by an alarm if stuck."""

import faulthandler
import functools
import gc
import http.server
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

import agnostic_data as ad
from agnostic_data import adapting, background
from agnostic_data.api.corpus import documents_of
from agnostic_data.batches import pipeline
from agnostic_data.store import documents as table
from agnostic_data.store import writer
from helpers import numbered_rows, numbers

PARENT = os.getpid()


def outcome(work):
    try:
        return work()
    except ad.DataError as error:
        return str(error)


def in_both(work, after_fork=lambda: None):
    """What `work` gives in a child, and then in the parent."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        signal.alarm(30)
        os.write(writing, json.dumps(outcome(work)).encode())
        gc.collect()  # Freeing what the child inherited must not harm the parent.
        os._exit(0)
    after_fork()
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
    return [json.loads(os.read(reading, 1 << 16)), outcome(work)]


def prefetching(iterator):
    """Take five items, slowly enough to start the thread."""
    for _ in range(5):
        next(iterator)
        time.sleep(0.003)
    assert any(thread.name == "agnostic-data-prefetch" for thread in threading.enumerate())
    return iterator


def batches(**options):
    return ad.Batches(numbered_rows(30), 1, shuffle=False, **options)


def slow_numbers():
    for number in range(1, 31):
        time.sleep(0.002)
        yield [number]


class Trap:
    """Holds a thread of the parent at the number 8, until it is released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def hold(self, number=8):
        if number == 8 and os.getpid() == PARENT:
            self.reached.set()
            self.released.wait()

    def transform(self, batch, random):
        self.hold(batch["input_ids"][0, 0])
        return batch

    def in_both(self, work):
        self.reached.wait()
        patience, background._PATIENCE_SECONDS = background._PATIENCE_SECONDS, 0
        found = in_both(work, self.released.set)
        background._PATIENCE_SECONDS = patience
        return found


def numpy_cases():
    run = prefetching(adapting.Run(batches(), deliver=dict))
    yield "run", in_both(lambda: numbers(run))
    items = prefetching(adapting.prefetched(slow_numbers()))
    yield "items", in_both(lambda: list(items))
    nested = prefetching(adapting.prefetched(adapting.prefetched(slow_numbers())))
    yield "nested", in_both(lambda: list(nested))
    trap = Trap()
    one_pass = prefetching(adapting.Run(batches(transform=trap.transform)).take_pass())
    yield "stuck pass", trap.in_both(lambda: numbers(one_pass))
    trap = Trap()
    stuck = prefetching(adapting.prefetched(trap.hold(number) or [number] for number in range(1, 31)))
    yield "stuck items", trap.in_both(lambda: list(stuck))

    trap = Trap()  # This thread is held inside a cached property, whose lock all corpora share.
    held = ad.Corpus.from_tokens([[1]])
    documents_of(held).lengths = lambda *_: trap.hold() or held[0]
    threading.Thread(target=lambda: held.lengths).start()
    yield "property", trap.in_both(lambda: [int(ad.Corpus.from_tokens([[1, 2]]).lengths[0])])
    yield "remote", remote(Trap())


def remote(trap):
    """The fork falls in a download that was started to read ahead."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("-3.tokens"):
                trap.hold()
            super().do_GET()

        def log_message(self, *arguments):
            pass

    folder = tempfile.mkdtemp(dir=sys.argv[2])
    table._TOKENS_AT_ONCE = writer.PART_TOKENS = 10
    # Bursts grow by the clock. A long one would need the held part before the fork, and wait for it for ever.
    pipeline._STEPS_TOGETHER = 1
    ad.Corpus.from_tokens([[number + 1, 0] for number in range(30)]).save(folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    corpus = ad.open_corpus(f"http://127.0.0.1:{server.server_port}", cache_dir=f"{folder}-cache")
    run = iter(ad.Batches(ad.pad(corpus, 2), 1, shuffle=False))
    for _ in range(5):
        next(run)
    return trap.in_both(lambda: numbers(run))


def torch_cases():
    import agnostic_torch

    for workers in (0, 1):
        loader = agnostic_torch.dataloader(batches(), num_workers=workers)
        iterator = prefetching(iter(loader))
        yield f"{workers} workers", in_both(lambda one=iterator, passes=loader: numbers(one) + numbers(passes))
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    context.Process(target=lambda: results.put(numbers(loader)), daemon=True).start()
    yield "daemon", [results.get(), numbers(loader)]


def jax_cases():
    import agnostic_jax

    iterator = prefetching(iter(agnostic_jax.dataset(batches())))
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    context.Process(target=lambda: results.put(outcome(lambda: numbers(iterator)))).start()
    yield "jax", [results.get(), numbers(iterator)]


def tokenizer_cases():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()

    def count():
        return ad.tokenize(
            [{"text": f"{os.getpid()} {time.time_ns()} word"}] * 500, tokenizer, max_unknown=1
        ).num_tokens

    count()
    yield "tokenize", in_both(count)


faulthandler.register(signal.SIGALRM, chain=True)  # Show where each thread is stuck.
signal.alarm(90)
print(json.dumps(dict(globals()[f"{sys.argv[1]}_cases"]())))
