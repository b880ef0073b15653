"""Finding out how a network takes photos: from its first nodes, its first weights and the user's photos."""
