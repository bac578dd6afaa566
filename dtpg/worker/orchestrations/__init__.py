"""How a worker takes the turns of orchestrations and entities."""
