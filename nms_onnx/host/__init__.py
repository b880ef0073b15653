"""The user's model: loading it, making it regular, probing it and saving the result."""
