"""Run the benchmarks, or those that are named, and print their tables. docs/benchmarks.md has the main ones."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.running import print_machine, run_groups

GROUPS = (
    "ingest",
    "tokenizing",
    "words",
    "sizes",
    "memory",
    "columns",
    "serving",
    "token_columns",
    "packing",
    "pretraining",
    "fine_tuning",
    "chats",
    "shaping",
    "finding",
    "objectives",
    "streams",
    "latency",
    "scale",
    "steps_of",
    "hub",
    "templates",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    groups = parser.parse_args().groups or GROUPS
    if unknown := [group for group in groups if group not in GROUPS]:
        parser.error(f"There is no group {unknown[0]!r}. Choose from: {', '.join(GROUPS)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            AGNOSTIC_DATA_CACHE=f"{folder}/cache",
            HF_DATASETS_CACHE=f"{folder}/datasets",
            HF_DATASETS_DISABLE_PROGRESS_BARS="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_UPDATE_DOWNLOAD_COUNTS="0",
            JAX_NUM_CPU_DEVICES="8",
            PYTHONWARNINGS="ignore",
            TRANSFORMERS_VERBOSITY="error",
        )
        print_machine()
        all_ran = run_groups([f"benchmarks.{group}" for group in groups], Path(folder))
    sys.exit(0 if all_ran else 1)


if __name__ == "__main__":
    main()
