"""The CUDA branches. The stand-in patches torch for good, so its tests run in a process of their own."""

from pathlib import Path

import pytest

from testing import fake_cuda


@pytest.mark.slow
def test_the_gpu_path_keeps_its_budgets_on_the_stand_in():
    fake_cuda.run_tests(Path(__file__).with_name("on_fake_cuda.py"))
