"""`SelectedRows`, and the trees in which it is a leaf beside arrays."""
