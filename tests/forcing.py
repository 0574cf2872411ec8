"""Overrules the choice of routes."""

import dataclasses

import jax

from jaxnorms._core import kernel as kernels
from jaxnorms._core import partitioning
from jaxnorms._core.routes import Backend, Route


def usable_routes(kernel, call):
    able = [route for route in kernel.routes if route.can_take(call)]
    return [*able, Route("reference", kernel.reference)]


def force(monkeypatch, kernel, route):
    """Has the kernel of this name take the route of this name, wherever that can run."""
    planned = kernels.route_of

    def route_of(own, call):
        named = [x for x in usable_routes(own, call) if (own.name, x.name) == (kernel, route)]
        return named[0] if named else planned(own, call)

    monkeypatch.setattr(kernels, "route_of", route_of)


def untried_routes(lower, monkeypatch, tried=None):
    """Calls `lower` until each of its kernels has taken every route that it can, once.

    It yields each program, with the names of the kernels and routes that are new in it.
    """
    planned, tried = kernels.route_of, set() if tried is None else tried
    new, left = set(), set()

    def route_of(kernel, call):
        untried = [x for x in usable_routes(kernel, call) if (kernel.name, x.name) not in tried]
        if not (kernel.routes and untried):
            return planned(kernel, call)
        new.add((kernel.name, untried[0].name))
        left.update((kernel.name, route.name) for route in untried)
        return untried[0]

    while True:
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "route_of", route_of)
            program = lower()
        yield program, set(new)
        tried |= new
        if not new or left <= tried:
            return
        new.clear()


def on_a_gpu(call):
    return dataclasses.replace(call, platform="cuda", backends=call.backends & _OF_A_GPU)


_OF_A_GPU = {Backend.XLA, Backend.TRITON}


def plan_as_on_a_gpu(monkeypatch):
    planned = kernels.route_of
    monkeypatch.setattr(kernels, "route_of", lambda own, call: planned(own, on_a_gpu(call)))


def triton_everywhere(monkeypatch):
    """Takes a Triton route wherever one can run, however small the arrays.

    With no card, the CPU stands in for one: it takes a GPU's routes, and interprets the kernels.
    """
    if jax.default_backend() == "cpu":
        import interpreter

        interpreter.install(monkeypatch)

        def backends_of(platform, module, local):
            return frozenset(_OF_A_GPU if local else {Backend.XLA})

        monkeypatch.setattr(kernels, "backends_of", backends_of)
        # The interpreter is a host callback, which cannot run in what the partitioner compiles.
        monkeypatch.setattr(partitioning, "can_call_back", lambda context: False)
        plan_as_on_a_gpu(monkeypatch)
    planned = kernels.route_of

    def route_of(kernel, call):
        ours = [x for x in usable_routes(kernel, call) if x.backend == Backend.TRITON]
        return ours[0] if ours else planned(kernel, call)

    monkeypatch.setattr(kernels, "route_of", route_of)
