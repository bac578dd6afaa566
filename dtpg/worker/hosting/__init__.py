"""What users configure: the code that a worker hosts, and its lifespan."""
