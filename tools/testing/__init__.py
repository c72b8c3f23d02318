"""Run an app on the real runtime in virtual time, under seeded schedules and faults."""

from unknot.testing.exploration import Exploration, Finding, explore
from unknot.testing.faults import Crash, Faults, Partition
from unknot.testing.simulation import SimulationFailed, simulate

__all__ = [
    "Crash",
    "Exploration",
    "Faults",
    "Finding",
    "Partition",
    "SimulationFailed",
    "explore",
    "simulate",
]
