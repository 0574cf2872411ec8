"""What is not a kernel: argument checks, floats, meshes, axes and scaled norms."""
