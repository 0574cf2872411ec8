"""How kernels run on the CPU."""
