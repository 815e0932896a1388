"""Best-fit decreasing, run on the histogram of sizes so that its cost hardly grows with the number of items."""

import bisect

import numpy as np

from agnostic_data.ragged import ranges


def best_fit(sizes: np.ndarray, capacity: int, most: int | None = None) -> np.ndarray:
    """Put each item in the fullest bin that has room for it. Returns the number of each item's bin, ``[items]``.

    `sizes` must be sorted from largest to smallest, and each must be from 1 to `capacity`. A bin takes at `most`
    so many items.

    >>> best_fit(np.array([3, 2, 2, 1]), 4).tolist()
    [0, 1, 1, 0]
    """
    size_starts = np.flatnonzero(np.diff(sizes, prepend=0))
    distinct_sizes = sizes[size_starts].tolist()
    items_per_size = np.diff(size_starts, append=len(sizes)).tolist()
    # Bins that were filled in the same way have consecutive numbers, so we keep them in groups: the first bin, how
    # many there are, and how many more items each may take.
    groups_by_room = {capacity: [(0, len(sizes) + 1, most or capacity)]}
    rooms = [capacity]  # The keys of `groups_by_room`, sorted.
    placements: list[int] = []  # Three numbers for each placement: its first bin, its bins, and its items per bin.
    for size, num_items in zip(distinct_sizes, items_per_size, strict=True):
        unplaced = num_items
        while unplaced:
            tightest = bisect.bisect_left(rooms, size)
            room = rooms[tightest]
            groups = groups_by_room[room]
            first_bin, group_size, vacancies = groups.pop()
            # A bin that takes an item stays the tightest while another one fits, so it takes as many as it can at once.
            items_per_bin = min(room // size, unplaced, vacancies)
            bins_used = min(group_size, unplaced // items_per_bin)
            placements += (first_bin, bins_used, items_per_bin)
            unplaced -= bins_used * items_per_bin
            if bins_used < group_size:
                groups.append((first_bin + bins_used, group_size - bins_used, vacancies))
            elif not groups:
                del groups_by_room[room], rooms[tightest]
            room_left = room - items_per_bin * size
            if room_left and items_per_bin < vacancies:
                if room_left not in groups_by_room:
                    groups_by_room[room_left] = []
                    bisect.insort(rooms, room_left)
                groups_by_room[room_left].append((first_bin, bins_used, vacancies - items_per_bin))
    first_bins, num_bins, items_each = np.array(placements, np.int64).reshape(-1, 3).T
    return np.repeat(ranges(first_bins, num_bins), np.repeat(items_each, num_bins))
