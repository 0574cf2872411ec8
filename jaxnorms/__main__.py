"""`python -m jaxnorms` prints the versions, the devices and the backends in use."""

import platform

import jax
import jaxlib
import numpy as np

import jaxnorms
from jaxnorms._native import library
from jaxnorms._triton import support


def main() -> None:
    print(f"jaxnorms {jaxnorms.__version__}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}")
    print(f"JAX {jax.__version__}, jaxlib {jaxlib.__version__}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"CPU backend: {library.status}")
    print(f"GPU backend: {support.status(jax.devices()[0].client)}")


if __name__ == "__main__":
    main()
