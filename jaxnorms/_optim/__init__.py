"""What is behind `jaxnorms.optim`. None of it imports optax."""
