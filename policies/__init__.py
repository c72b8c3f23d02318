"""Every decision, as synchronous code that takes a message and the time and returns effects."""
