"""The parts of a running domain. `runtime.py` wires them, and no part imports it."""
