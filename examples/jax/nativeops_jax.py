"""The names under which release 1.0 had JAX's operations. New code imports `nativeops.jax`."""

from nativeops.jax import PreparedFsa, lstm2, prepare
from nativeops.jax import full_sum_loss as full_sum

__all__ = ["PreparedFsa", "full_sum", "lstm2", "prepare"]
