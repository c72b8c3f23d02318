"""The parts of a running domain. `assembly/runtime.py` wires them."""
