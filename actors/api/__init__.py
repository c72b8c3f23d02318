"""What users hold, and all that the tools and bridges may import from the runtime."""
