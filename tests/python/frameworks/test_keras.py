"""A process has one Keras backend, so each runs keras_cases.py in a process of its own."""

from pathlib import Path

import pytest

from support import python


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras(backend):
    cases = Path(__file__).with_name("keras_cases.py")
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, env={"KERAS_BACKEND": backend})
