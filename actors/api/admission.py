"""The public functions by which a proposer deals with an executor."""

from unknot.actors.admission.proposing import (
    Accept,
    contract,
    delegate,
    published_envelope,
    residual_capacity,
)

__all__ = ["Accept", "contract", "delegate", "published_envelope", "residual_capacity"]
