"""The error for samplers that need a backend which the kernels do not support."""

from typing import Any, NoReturn

from pytensor.compile import optdb
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import graph_rewriter

from ou_pymc.errors import InputError


def register_jax_error(op_type: type[Op]) -> None:
    """Make JAX compilation of an `op_type` raise an `InputError` that names the supported samplers."""

    @graph_rewriter
    def register(graph: Any) -> None:
        # Registered as a JAX rewrite, so that JAX is imported only when a graph is compiled for it.
        from pytensor.link.jax.dispatch import jax_funcify

        jax_funcify.register(op_type, _raise_jax_error)

    optdb.register(f"ou_pymc_refuse_{op_type.__name__}", register, "jax", position=100)


def _raise_jax_error(op: Op, **keywords: Any) -> NoReturn:
    raise InputError(
        "The phylogenetic distributions cannot run on JAX, and so not with numpyro, blackjax or nutpie's JAX backend. "
        'Use ou.fit, or pm.sample with nuts_sampler="nutpie" or "pymc" on the default backend, Numba.'
    )
