"""Best-fit decreasing, run on the histogram of sizes so that its cost hardly grows with the number of items."""

import bisect

import numpy as np

from agnostic_data.ragged import ranges


def best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """The bin of each item. `sizes` must fall, and lie from 1 to `capacity`.

    >>> best_fit(np.array([3, 2, 2, 1]), 4).tolist()
    [0, 1, 1, 0]
    """
    firsts = np.flatnonzero(np.diff(sizes, prepend=0))
    histogram = zip(sizes[firsts].tolist(), np.diff(firsts, append=len(sizes)).tolist(), strict=True)
    # Bins that were filled alike have neighbouring numbers, so they are kept as runs: (first bin, how many).
    runs_by_room = {capacity: [(0, len(sizes) + 1)]}
    rooms = [capacity]
    placed: list[int] = []
    for size, number in histogram:
        left = number
        while left:
            at = bisect.bisect_left(rooms, size)
            room = rooms[at]
            runs = runs_by_room[room]
            first, count = runs.pop()
            # The tightest bin is tighter still once it has an item, so it takes all that it can.
            each = min(room // size, left)
            used = min(count, left // each)
            placed += (first, used, each)
            left -= used * each
            if used < count:
                runs.append((first + used, count - used))
            elif not runs:
                del runs_by_room[room], rooms[at]
            if room := room - each * size:
                if room not in runs_by_room:
                    runs_by_room[room] = []
                    bisect.insort(rooms, room)
                runs_by_room[room].append((first, used))
    first_bins, num_bins, items_each = np.array(placed, np.int64).reshape(-1, 3).T
    return np.repeat(ranges(first_bins, num_bins), np.repeat(items_each, num_bins))
