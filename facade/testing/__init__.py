"""Run the real runtime in virtual time."""
