"""The one rule by which the pauses between tries grow."""


def backoff(pause: float, longest: float, *, least: float = 0.0, doublings: int = 1) -> float:
    """`pause` doubled, and then kept between `least` and `longest`.

    Give it the last pause, or give it the first with a count of the tries since.
    """
    return min(max(pause * 2.0 ** min(doublings, 64), least), longest)
