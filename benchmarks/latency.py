"""How long people and training loops wait."""

import compileall
import itertools
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import agnostic_data as ad
from benchmarks import data
from benchmarks.measuring import Run, check_target, figure, print_table, race, timed

STEPS, STEP_SECONDS = 1000, 0.01


def waiting(loader: Iterable[Any]) -> Run:
    """The share of a loop's time that lies between its steps. A step sleeps, as one on an accelerator does."""
    edges = []
    for _ in itertools.islice(loader, STEPS):
        edges.append(time.perf_counter())
        time.sleep(STEP_SECONDS)
        edges.append(time.perf_counter())
    return Run((sum(edges[2::2]) - sum(edges[1:-1:2])) / (edges[-1] - edges[0]), None)


def _python(*arguments: Any) -> Run:
    return timed(
        lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True).returncode
    )


def _importing(statement: str) -> Run:
    code = f"import time; started = time.perf_counter(); {statement}; print(time.perf_counter() - started)"
    return Run(float(subprocess.check_output([sys.executable, "-c", code])), 0)


def run(folder: Path) -> None:
    import jax

    import agnostic_jax
    import agnostic_torch

    batches = ad.Batches(ad.pack(data.corpus(folder), 1024), 32, epochs=None)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("data",)), jax.P("data"))
    loaders = {
        "PyTorch": agnostic_torch.dataloader(batches),
        "JAX, 8 simulated devices": agnostic_jax.dataset(batches, sharding),
    }
    runs = race({name: partial(waiting, loader) for name, loader in loaders.items()}, 3)
    for name, run in runs.items():
        check_target(f"{name}: % of the time spent waiting", 100 * run.seconds, at_most=1)
    rows = [(name, f"{run.seconds:.2%}") for name, run in runs.items()]
    print_table(
        "Waiting for packed 32 × 1,024 batches in a loop whose step takes 10 ms",
        ("", "share of the time spent waiting"),
        rows,
    )

    compileall.compile_dir(Path(ad.__file__).parent, quiet=1)  # As installing a wheel does, and as numpy has.
    config = folder / "long-run.yaml"
    config.write_text(
        f"{{source: {data.jsonl(folder)}, tokenizer: {data.GPT2}, layout: {{kind: pack, length: 1024}}, "
        "batches: {batch_size: 32, epochs: 1000}}"
    )
    inspect = partial(_python, "-m", "agnostic_data", "inspect", config, "--num-samples", 1, "--step")
    last = f"inspect, step {len(ad.load_config(config).build()) - 1:,}"
    contenders = {
        "import numpy": partial(_importing, "import numpy"),
        "import agnostic_data": partial(_importing, "import agnostic_data"),
        "the same, with Batches and pack": partial(_importing, "from agnostic_data import Batches, pack"),
        "python -c 'import torch'": partial(_python, "-c", "import torch"),
        "inspect, step 0": partial(inspect, 0),
        last: partial(inspect, -1),
    }
    numpy, ours, in_use, torch, first, final = seconds = [run.seconds for run in race(contenders, 9).values()]
    check_target("our import's time ÷ numpy's", ours / numpy, at_most=1.5)
    check_target("the same, once Batches and pack are used", in_use / numpy, at_most=1.5)
    check_target("inspect's time, last step ÷ first", final / first, at_most=1.2)
    check_target("inspect's time, last step ÷ importing torch", final / torch, at_most=1)
    rows = zip(contenders, map(figure, seconds), strict=True)
    print_table("Starting up, with a warm cache", ("", "seconds"), rows)
