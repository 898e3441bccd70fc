"""The heaviest matching of a small bipartite graph.

Two hosts must break ties alike, whatever else they have installed, so no library does this.
"""

from collections.abc import Mapping

Edge = tuple[int, int]  # a row and a column


def heaviest_matching(weights: Mapping[Edge, int]) -> list[Edge]:
    """Of the matchings with the most edges, one whose weights have the greatest sum.

    Each turn adds an edge along the augmenting path that gains most, so that the matching is
    always the heaviest of its size.
    """
    row_of: dict[int, int] = {}
    while True:
        column_of = {row: column for column, row in row_of.items()}
        gains, reached_from = _best_paths(weights, row_of)
        free = [column for column in gains if column not in row_of]
        if not free:
            return sorted(column_of.items())
        column: int | None = max(free, key=gains.__getitem__)
        while column is not None:
            row = row_of[column] = reached_from[column]
            column = column_of.get(row)


def _best_paths(
    weights: Mapping[Edge, int], row_of: Mapping[int, int]
) -> tuple[dict[int, int], dict[int, int]]:
    """By column: the gain of the best alternating path from a free row, and its last row."""
    taken = set(row_of.values())
    row_gains = {row: 0 for row, _ in weights if row not in taken}
    gains: dict[int, int] = {}
    reached_from: dict[int, int] = {}
    improved = True
    while improved:  # Bellman-Ford
        improved = False
        for (row, column), weight in weights.items():
            if row not in row_gains or row_of.get(column) == row:
                continue
            gain = row_gains[row] + weight
            if column not in gains or gain > gains[column]:
                gains[column], reached_from[column], improved = gain, row, True
                if (holder := row_of.get(column)) is not None:
                    row_gains[holder] = gain - weights[holder, column]
    return gains, reached_from
