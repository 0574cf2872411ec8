"""Keeps the modules that older pickles name importable, as aliases of today's.

A pickle names the module that defined a class or function, so a stored `PerExample`, or a model
that holds one of our ops, would otherwise not open.
"""

import sys

import jaxnorms
from jaxnorms import forward
from jaxnorms._clipping import spikes
from jaxnorms._core import checks
from jaxnorms._private import clipped_grad
from jaxnorms._rows import selected_rows
from jaxnorms._sparse import arguments

_ALIASES = {
    # The public names of these packages and modules are all in `jaxnorms` itself.
    **dict.fromkeys(["_common", "_ops", "_optim", "_transforms"], jaxnorms),
    **dict.fromkeys(["_sparse.lookup", "_transforms.sparse_grad"], jaxnorms),
    **{f"_ops.{name}": jaxnorms for name in forward.__all__},
    "_common.checks": checks,
    "_optim.spikes": spikes,
    "_sparse.selected_rows": selected_rows,
    "_transforms.arguments": arguments,
    "_transforms.clipped_grad": clipped_grad,
}
sys.modules.update({f"jaxnorms.{name}": module for name, module in _ALIASES.items()})
