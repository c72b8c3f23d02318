"""Where durable state and scheduled calls are kept. It imports nothing from `actors/`."""
