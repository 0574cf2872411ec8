"""The kernels for NVIDIA's cards. Those in `src` need Triton, and the files here launch them."""
