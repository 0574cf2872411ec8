"""What every feature is built on: checks, floats, meshes, kernels, and the helpers of rules."""
