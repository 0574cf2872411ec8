"""Records what PyTorch gives for its rows of the migration guide. It needs torch and transformers.

python tests/record_pytorch.py
"""

import numpy as np
import torch
import transformers
from manual import RECORDED, inputs, layer_rows, migration_rows
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm


def namespace():
    names = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in inputs().items()}
    return names | {
        "torch": torch,
        "F": torch.nn.functional,
        "GemmaRMSNorm": GemmaRMSNorm,
        "clip_grad_norm_": torch.nn.utils.clip_grad_norm_,
    }


def layer_results(code, dtype):
    names = namespace()
    names |= {key: names[key].to(dtype) for key in ("small", "weight", "bias")}
    result = eval(code, names | {"x": names["small"]})
    if isinstance(result, torch.nn.Module):
        result.weight.data = names["weight"]
        result = result(names["small"])
    return [result]


def results(code):
    """The value and its gradient, or what the row changes in place."""
    names = namespace()
    x, table = (names[key].requires_grad_() for key in ("x", "table"))
    if "clip_grad_norm_" in code:
        x.grad, table.grad = x.detach().clone(), table.detach().clone()
        norm = eval(code, names | {"params": [x, table]})
        return [x.grad, table.grad, norm]
    result = eval(code, names)
    if isinstance(result, torch.optim.Optimizer):
        for ids in names["ids"]:
            result.zero_grad()
            torch.nn.functional.embedding(ids, table, sparse=True).sin().sum().backward()
            result.step()
        return [table]
    return [result, *torch.autograd.grad(result.sin().sum(), [x, table], materialize_grads=True)]


if __name__ == "__main__":
    found = {row.theirs: results(row.theirs) for row in migration_rows("From PyTorch")}
    for row in layer_rows("PyTorch", "transformers"):
        for dtype in ("float32", "bfloat16"):
            found[f"{row.theirs} {dtype}"] = layer_results(row.theirs, getattr(torch, dtype))
    arrays = {
        f"{key} {number}": x.detach().float().numpy()
        for key, values in found.items()
        for number, x in enumerate(values)
    }
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    np.savez(RECORDED, versions=versions, **arrays)
