"""How a worker runs activities."""
