"""Encoded values with one byte changed."""

import contextlib

from unknot.values import Unfit, to_json


def count_refusals(codec, data, chance, tries):
    """How many damaged copies `codec` refuses. Any error but `Unfit` is raised."""
    refused = 0
    for _ in range(tries):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        with contextlib.suppress(Unfit):
            to_json(bytes(damaged))
        try:
            codec.decode(bytes(damaged))
        except Unfit:
            refused += 1
    return refused
