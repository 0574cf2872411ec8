"""`python -m jaxnorms` prints the versions, the devices and the backend in use."""

import platform

import jax
import jaxlib
import numpy as np

import jaxnorms
from jaxnorms._native import library


def main() -> None:
    print(f"jaxnorms {jaxnorms.__version__}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}")
    print(f"JAX {jax.__version__}, jaxlib {jaxlib.__version__}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"CPU backend: {library.status}")


if __name__ == "__main__":
    main()
