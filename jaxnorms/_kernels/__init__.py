"""One file a kernel: its types, its rules, and the XLA form that defines it.

How a kernel is run is up to `cpu` and `gpu`, which add their routes to it when they are imported.
"""

import jaxnorms._kernels.cpu.native
import jaxnorms._kernels.cpu.xla
import jaxnorms._kernels.gpu.xla  # noqa: F401
