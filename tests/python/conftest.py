"""Settings and fixtures for all the Python tests."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # gpu-check sets it, and TensorFlow's tests follow
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")  # for shard_map

# Seeded, so that CI gives the same verdict every time. `--hypothesis-profile=long` searches anew.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=60, **_COMMON)
settings.register_profile("long", derandomize=False, max_examples=3000, **_COMMON)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def test_data():
    folder = os.environ.get("NATIVEOPS_TEST_DATA")
    if not folder:
        pytest.skip("NATIVEOPS_TEST_DATA is not set: CONTRIBUTING.md says where to get the data")
    return Path(folder)
