"""Which rows each step takes.

An epoch's rows stand in a line, and a *place* is an index into that line. A step gets its rows in two moves:

1. `Schedule.places_of` (schedule.py) gives its places. ramp.py counts them off by the batch size, and skips.py says
   which are left out.
2. `RowSource.take` (source.py) gives the rows at those places. Row sources form a tree, in which each knows only its
   children: `BalancedRows` (balancing.py) over `SortedRows` (pools.py) over `MixedRows` (mix.py) over `StoredRows`
   (stored.py) and `StreamedRows` (stream.py).

shuffle.py, reshuffling.py, interleaving.py and budget.py are the arithmetic under those. description.py has what each
of them writes in a saved state.
"""
