"""Cases that any adapter must pass. They need no framework, and no pytest.

From pytest::

    @pytest.mark.parametrize("case", conformance.CASES, ids=str)
    def test_my_adapter(case):
        case.check(my_adapter)

An adapter is ``adapter(batches, rank, world_size, state)``. It returns an iterator over that rank's batches, which
starts from `state` unless that is None, and has a `get_state` method.

>>> CASES[0].check(numpy_adapter)

Start reading at `cases.py`. A case pairs a check from `checks.py` with a `Scenario`, which describes a pipeline. The
scenario builds its batches twice: with the library, and with a slow reference that works on lists, one token at a time.
The check passes the library's batches through the adapter, and compares the result with the reference's.

To cover something new, describe it, give it a reference, and add a case to `cases.py`:

=======================================  =====================  =========================
What is new                              Its description        Its reference
=======================================  =====================  =========================
A kind of record                         `corpora.py`           the same class
A stream and its eras                    `sources.py`           the same class
A layout or one of its options           `sources.py`           `reference.py`
A shuffle, a mixture or a schedule       `scenarios.py`         `reference_order.py`
A transform, such as a new objective     `scenarios.py`         `reference_transforms.py`
A format                                 `scenarios.py`         `reference_formats.py`
An extra field                           `scenarios.py`         the same class
=======================================  =====================  =========================
"""

from agnostic_data.conformance.adapters import numpy_adapter
from agnostic_data.conformance.cases import CASES

__all__ = ["CASES", "numpy_adapter"]
