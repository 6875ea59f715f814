"""Students as each released format stored them, and the models that they were made from."""
