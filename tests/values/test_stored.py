"""Values that release 0.2.0 stored still load, and the keys that it made of them still match."""

import random
import subprocess
import sys
from pathlib import Path

from msgspec import msgpack

from tests.releases import environment_of
from tests.values.generated import Generator, portrait
from unknot.values import Codec, encode, to_json

SEEDS = 200
WRITE = f"""
import random, sys
from msgspec import msgpack
from tests.values.generated import Generator
from unknot.actors.values import Unfit, encode, to_json

written = []
for seed in range({SEEDS}):
    kind = Generator(random.Random(seed)).kind(seed % 4)
    for value in (kind.draw(), [kind.draw() for _ in range(5)]):
        try:
            written.append((data := encode(value), ascii(to_json(data, classes=True))))
        except Unfit:  # it had no form for an integer past 64 bits
            written.append(None)
sys.stdout.buffer.write(msgpack.encode(written))
"""


def test_what_the_release_wrote_for_generated_types_loads_whole():
    root, environment = Path(__file__).parents[2], environment_of("7639512")
    output = subprocess.check_output([sys.executable, "-c", WRITE], cwd=root, env=environment)
    written = msgpack.decode(output)
    assert written.count(None) < len(written) / 4
    for seed in range(SEEDS):
        kind = Generator(random.Random(seed)).kind(seed % 4)
        one, several = kind.draw(), [kind.draw() for _ in range(5)]
        for annotation, value in ((kind.annotation, one), (list[kind.annotation], several)):
            if (stored := written.pop(0)) is None:
                continue
            data, shown = stored
            assert portrait(Codec(annotation).decode(data)) == portrait(value), seed
            assert ascii(to_json(data, classes=True)) == shown, seed
            # The release wrote a set in the order of its hashes, which decided between 1 and True.
            if b"frozenset" not in data:
                assert ascii(to_json(encode(value, verbatim=True), classes=True)) == shown, seed
