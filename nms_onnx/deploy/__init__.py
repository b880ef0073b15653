"""Getting a model to where it runs: int8 and Triton."""
