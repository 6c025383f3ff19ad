"""Arranging the sequences of one batch to minimize padding. The gradient of the batch is unchanged."""

import heapq
from itertools import pairwise

# The fixed cost of one more forward pass on a CPU, which reads the weights again, in tokens.
PASS_COST = 48


def pack_sequences(lengths: list[int], max_width: int, hidden_size: int) -> list[list[int]]:
    """Assign the sequence indices to rows of at most `max_width` tokens, minimizing the estimated cost."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])

    def assign_rows(row_count: int) -> tuple[float, list[list[int]]]:
        rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(row_count)]
        for index in longest_first:
            width, indices = rows[0]
            heapq.heapreplace(rows, (width + lengths[index], [*indices, index]))
        width = max(width for width, _ in rows)
        # Attention spans the whole row. At a width of `hidden_size` it costs about as much as the linear layers.
        cost = row_count * width * (1 + width / hidden_size)
        is_valid = width <= max_width or row_count == len(lengths)
        return cost if is_valid else float("inf"), [indices for _, indices in rows]

    # At most 16 candidates, so that the search is linear in the batch size.
    row_counts = {len(lengths), *(-(-len(lengths) * part // 16) for part in range(1, 16))}
    return min(map(assign_rows, sorted(row_counts)), key=lambda candidate: candidate[0])[1]


def group_by_length(lengths: list[int]) -> list[list[int]]:
    """Partition the sequence indices into separate forward passes, minimizing the estimated cost."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    ends = [*(end for end in range(1, len(order)) if lengths[order[end]] > lengths[order[end - 1]]), len(order)]
    # Maps each prefix length to the cost and the boundaries of its best partition.
    best = {0: (0, [0])}
    for end in ends:
        width = lengths[order[end - 1]]
        cost, bounds = min((cost + PASS_COST + (end - start) * width, bounds) for start, (cost, bounds) in best.items())
        best[end] = cost, [*bounds, end]
    return [order[start:end] for start, end in pairwise(best[len(order)][1])]
