"""Settings for the tests and for the docstrings' examples."""

import atexit
import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

_cache = tempfile.mkdtemp(prefix="agnostic-data-tests-")
atexit.register(shutil.rmtree, _cache, ignore_errors=True)
os.environ.update(
    AGNOSTIC_DATA_CACHE=_cache,
    HF_DATASETS_CACHE=f"{_cache}/datasets",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="8",
    OMP_NUM_THREADS="1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
