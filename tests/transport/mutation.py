"""Seeded damage to msgpack: to its bytes, to its structure, and to the values in it."""

import math
from collections import deque

import msgspec
from msgspec import inspect, msgpack

ABSURD = {
    int: [0, 1, -1, 2, 513, 2**31, 2**48, 2**48 + 1, 2**62 - 1, 2**62, -(2**63), 2**64 - 1],
    float: [0.0, -1.0, 5e-324, 1e-9, 0.999999, 1e6, 1e12, 1e300, -1e300, math.inf, math.nan],
    str: ["", " ", "*", "a.b", ">", "\n", "\0", "%s", "/", "#0", "é" * 64, "x" * 300, "x" * 5000],
    bool: [False, True],
    bytes: [b"", b"\xc1", b"\x91" * 2000, b"\xdd\xff\xff\xff\xff"],
}
OTHERS = [None, (), ((),), {}, msgpack.Ext(1, b"\x92\xa0\x90"), msgpack.Ext(9, b"")]


class Mutator:
    """It also uses values from live traffic, so that ids, keys and pins often name real things."""

    def __init__(self, rng):
        self.rng = rng
        self._seen = {kind: deque(maxlen=64) for kind in ABSURD}

    def learn(self, data):
        for holder, key in _places([_unpack(data)]):
            if (seen := self._seen.get(type(holder[key]))) is not None and holder[key] not in seen:
                seen.append(holder[key])

    def damage(self, data):
        rng = self.rng
        if rng.random() < 0.1 or (tree := _unpack(data)) is None:
            at = rng.randrange(len(data) + 1)
            flipped = data[:at] + rng.randbytes(1) + data[at + 1 :]
            return rng.choice([data[:at], data + data[at:], flipped, rng.randbytes(at)])
        root = [tree]
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            holder, key = rng.choice(list(_places(root)))
            holder[key] = self._change(holder[key])
        return msgpack.encode(root[0])

    def stretch(self, data, decode):
        """Change several values, keeping only the changes that `decode` still accepts."""
        root = [msgpack.decode(data)]
        numbers = [(at, key) for at, key in _places(root) if type(at[key]) in (int, float, bytes)]
        places = [*numbers * 4, *_places(root)]  # a changed name seldom gets past the door
        for holder, key in self.rng.choices(places, k=self.rng.randrange(1, 8)):
            old, holder[key] = holder[key], self._change(holder[key])
            try:
                decode(msgpack.encode(root[0]))
            except msgspec.DecodeError:
                holder[key] = old
        return msgpack.encode(root[0])

    def invent(self, cls):
        """A value of the right shape, as plain data."""
        return self._invent(inspect.type_info(cls), 0)

    def _change(self, value):
        rng, kind = self.rng, type(value)
        if value is None or rng.random() < 0.08:
            return rng.choice([*OTHERS, *map(self._leaf, ABSURD)])
        if kind is bytes and rng.random() < 0.8:
            return self.damage(value)
        if kind is str and rng.random() < 0.3:
            return value + rng.choice(["#", "#1", "@0", "!h", "!w", "0", "x" * (300 - len(value))])
        if kind is int and abs(value) < 2**63 - 1 and rng.random() < 0.3:
            return value + rng.choice([-1, 1])
        if kind is list:
            return rng.choice([[], value[1:], value[:-1], value[::-1], _copy(value * 2)])
        return self._leaf(kind) if kind in ABSURD else rng.choice(OTHERS)

    def _leaf(self, kind):
        return self.rng.choice((self.rng.random() < 0.5 and self._seen[kind]) or ABSURD[kind])

    def _invent(self, info, depth):
        rng = self.rng
        match info:
            case inspect.StructType(fields=fields, tag=tag, array_like=array_like):
                body = {field.name: self._invent(field.type, depth + 1) for field in fields}
                body = {info.tag_field: tag, **body} if tag else body
                return list(body.values()) if array_like else body
            case inspect.UnionType(types=types):
                return self._invent(rng.choice(types), depth)
            case inspect.LiteralType(values=values):
                return rng.choice(values)
            case inspect.TupleType(item_types=types):
                return [self._invent(each, depth + 1) for each in types]
            case inspect.CollectionType(item_type=item):
                return [
                    self._invent(item, depth + 1) for _ in range(rng.randrange(3) * (depth < 6))
                ]
            case inspect.DictType(value_type=item):
                return {self._leaf(str): self._invent(item, depth) for _ in range(rng.randrange(2))}
            case inspect.NoneType():
                return None
            case inspect.AnyType():
                return self._change(None)
        return next(
            (value for _ in range(20) if _fits(value := self._leaf(_LEAVES[type(info)]), info)),
            _LEAVES[type(info)](),
        )


_LEAVES = {
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.StrType: str,
    inspect.BoolType: bool,
    inspect.BytesType: bytes,
}


def _fits(value, info):
    least, most, longest = (getattr(info, name, None) for name in ("ge", "le", "max_length"))
    return (
        (least is None or value >= least)
        and (most is None or value <= most)
        and (longest is None or len(value) <= longest)
    )


def _unpack(data):
    try:
        return msgpack.decode(data)
    except (msgspec.DecodeError, RecursionError, ValueError):
        return None


def _copy(tree):
    return msgpack.decode(msgpack.encode(tree))


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], list | dict):
            yield from _places(holder[key])
