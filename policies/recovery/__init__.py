"""Finding deadlocks and breaking them."""
