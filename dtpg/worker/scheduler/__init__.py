"""How a worker talks to the scheduler."""
