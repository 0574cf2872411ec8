"""optax's own tests of its clips, run from the installed package on ours."""

import importlib
import unittest

import optax
import pytest

import jaxnorms

pytestmark = pytest.mark.usefixtures("default_promotion")


def per_example_clip(grads, l2_norm_clip):
    sums, norms = jaxnorms.clipped_sum(grads, l2_norm_clip)
    return sums, (norms > l2_norm_clip).sum()


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


@pytest.mark.parametrize(
    ("module", "word"),
    [
        ("transforms._clipping_test", "global_norm"),
        ("transforms._monitoring_test", ""),
        ("schedules._inject_test", "overriding_hyperparam"),
    ],
)
def test_optax_passes_its_tests_with_our_clips(module, word, monkeypatch):
    for holder in (optax.transforms, optax.transforms._clipping):
        monkeypatch.setattr(holder, "clip_by_global_norm", jaxnorms.optim.clip_by_global_norm)
        monkeypatch.setattr(holder, "per_example_global_norm_clip", per_example_clip)
    suite = unittest.defaultTestLoader.loadTestsFromModule(
        importlib.import_module(f"optax.{module}")
    )
    result = unittest.TestResult()
    unittest.TestSuite(test for test in cases(suite) if word in test.id()).run(result)
    assert result.testsRun > 0
    assert result.wasSuccessful(), result.errors + result.failures
