"""Embedding tables, their sparse gradients, and the optimizers that apply those."""
