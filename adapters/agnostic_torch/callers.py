"""Find the framework's object that is calling us. This is the only place that looks at the call stack.

Lightning and Accelerate tell a loader nothing unless they wrap it, and ours must not be wrapped. So when one of them
reads an attribute of the loader, or iterates over it, the loader looks for it among its callers.

Fabric and Accelerate have no hook for this. Lightning's Trainer has callbacks, but the user would have to pass ours,
or an entry point would add it to every Trainer in the environment, whatever its data.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any


def callers_in(packages: Collection[str]) -> Iterator[Any]:
    """The `self` of each method of these packages that is running on this thread, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back
