"""A PettingZoo environment as a Gymnasium one, in which each step is one agent's move."""
