"""What users hold, and all that the facade may import from the runtime."""
