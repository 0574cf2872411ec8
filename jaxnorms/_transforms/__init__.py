"""Function transformations, which work by reading a jaxpr."""
