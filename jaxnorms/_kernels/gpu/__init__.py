"""How kernels run on GPUs and TPUs."""
