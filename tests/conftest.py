import functools
import gc
import os

import pytest

# The tests' arrays are tiny, so optimizing XLA's code, or sharing the work among threads, costs more than it saves.
# Child processes inherit these settings.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Where a test gives JAX a cache, it keeps even what was quick to compile.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# The frameworks make millions of objects, and by default the garbage collector would walk them again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # What has been imported by this point stays until the end.


@pytest.fixture(scope="session", autouse=True)
def real_vocabularies_are_loaded_once():
    """fastokens takes 0.4 s to load a real vocabulary. Each `FastEngine` around it is still new, and checks itself."""
    import fastokens

    load = fastokens.Tokenizer.from_json_str
    load_once = functools.lru_cache(maxsize=6)(load)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastokens.Tokenizer, "from_json_str", lambda text: (load_once if len(text) > 1e6 else load)(text))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, which child processes use too."""
    monkeypatch.setenv("AGNOSTIC_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """The texts that the "bytes" tokenizer is asked to encode."""
    from agnostic_data.tokenizers.byte_tokenizer import ByteTokenizer

    seen, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "warm_up", lambda self: None)
    monkeypatch.setattr(ByteTokenizer, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    return seen
