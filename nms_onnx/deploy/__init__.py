"""Getting a model onto a server."""
