"""Cases that any adapter must pass. They need only numpy.

From pytest::

    @pytest.mark.parametrize("case", conformance.CASES, ids=str)
    def test_my_adapter(case):
        case.check(my_adapter)

An adapter is ``adapter(batches, rank, world_size, state)``. It returns an iterator over that rank's batches, which
starts from `state` unless that is None, and has a `get_state` method.

>>> CASES[0].check(numpy_adapter)
"""

from agnostic_data.conformance.adapters import numpy_adapter
from agnostic_data.conformance.cases import CASES

__all__ = ["CASES", "numpy_adapter"]
