"""Copy the tokens of some sequences out of the parts, and put BOS, EOS and padding around them."""

import numpy as np

from agnostic_data.layouts.contents import Contents


def may_spill(contents: Contents, num_slots: int) -> bool:
    """Whether the pieces fill all these slots, and each sequence has its pieces in the order of their addresses."""
    if contents.pieces.sizes.sum() != num_slots:
        return False
    addresses, _ = contents.located
    return bool(((addresses[1:] >= addresses[:-1]) | (contents.columns[1:] == 0)).all())


def read_tokens(
    contents: Contents, sequence_starts: np.ndarray, size: int, scattered: bool, spills: bool = False
) -> np.ndarray:
    """Read the tokens into an array ``[size]`` that is padding elsewhere.

    Each sequence goes at its index in `sequence_starts`. `scattered` says that the reads are in random order.
    `spills` is quicker, for sequences that `may_spill`. Each needs `SPILL` spare slots behind it, which get any ids.
    """
    pieces = contents.pieces
    frame = contents.layout.frame
    parts = contents.layout.table.parts
    addresses, framed = contents.located
    piece_slots = sequence_starts[pieces.sequences] + contents.columns

    # These count a document's own tokens, after any cut. So its BOS is at -1, and its EOS at `lengths`.
    lengths = framed.lengths - framed.cut
    piece_starts = pieces.starts - framed.num_bos
    piece_stops = piece_starts + pieces.sizes
    starts = np.maximum(piece_starts, 0)
    stops = np.minimum(piece_stops, lengths)
    token_to_slot = piece_slots - piece_starts

    sources, counts, destinations = addresses + starts, stops - starts, starts + token_to_slot
    if framed.seam is not None:  # The response needs a copy of its own, since it is stored beyond the cut tokens.
        seams = np.clip(framed.seam, starts, stops)
        prompts = sources, seams - starts, destinations
        responses = addresses + seams + framed.cut, stops - seams, seams + token_to_slot
        sources, counts, destinations = (
            np.stack(column, axis=1).reshape(-1) for column in zip(prompts, responses, strict=True)
        )

    frame_fits_dtype = max(frame.bos or 0, frame.eos or 0, frame.pad) <= np.iinfo(parts.dtype).max
    fill = frame.pad if frame_fits_dtype else 0
    tokens = parts.gather(sources, counts, destinations, size, None if spills else fill, scattered)
    if not frame_fits_dtype:  # Widen the tokens first, and then fill in the padding between the copies.
        edges = np.append(np.stack([destinations, destinations + counts], axis=1), size)
        is_padding = np.repeat(np.arange(len(edges)) % 2 == 0, np.diff(edges, prepend=0))
        tokens = np.where(is_padding, np.int32(frame.pad), tokens.astype(np.int32))
    if frame.bos is not None:
        tokens[piece_slots[piece_starts < 0]] = frame.bos
    if frame.eos is not None:
        tokens[(lengths + token_to_slot)[piece_stops > lengths]] = frame.eos
    return tokens
