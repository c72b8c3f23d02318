"""Domains in separate processes and on separate hosts, joined by a NATS server or cluster."""

from importlib.util import find_spec

if find_spec("nats") is None or find_spec("nkeys") is None:
    raise ModuleNotFoundError(
        'the NATS transport needs the `nats` extra: run pip install ".[nats]" in a clone of unknot',
        name="nats",
    )

from unknot.transport.nats.credentials import Credentials
from unknot.transport.nats.transport import NatsTransport

__all__ = ["Credentials", "NatsTransport"]
