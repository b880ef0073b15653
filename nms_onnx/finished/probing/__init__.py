"""Finding out what a model does after its last layers: from its data flow, and by experiment."""
