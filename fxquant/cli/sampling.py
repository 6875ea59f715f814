"""Which of a user's samples the command reads, and how many at a time."""

BATCH = 8
"""`compare` runs and times batches of this size. Larger batches would take more memory."""


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly over `count` items."""
    taken = min(most, count)
    return [index * count // taken for index in range(taken)]
