import numpy as np
from stepfeed.batching.layout import aligned, most_rows, width_for

def stable_order(keys, limit):
    return (keys.astype(np.uint16) if limit < 2**16 else keys).argsort(kind="stable")

def slots_bound(lengths, layout, dp_size):
    return -(-int(lengths.sum()) // (layout.max_tokens * dp_size))

def assign(lengths, layout, dp_size, groups):
    places = np.zeros(len(lengths), np.int64)
    sizes = aligned(layout, lengths) if layout.packed else width_for(layout, lengths)
    place, room, rows = -1, 0, 0
    for i in np.argsort(-sizes, kind="stable"):
        if rows == 0 or (layout.packed and sizes[i] > room):
            place, room = place + 1, layout.longest
            rows = (layout.max_samples or 2**60) if layout.packed else most_rows(layout, sizes[i])
        places[i], room, rows = place, room - sizes[i], rows - 1
    return places
