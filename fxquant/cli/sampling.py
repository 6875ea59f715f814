"""Which of a user's samples the command reads."""


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly over `count` items."""
    return [index * count // min(most, count) for index in range(min(most, count))]
