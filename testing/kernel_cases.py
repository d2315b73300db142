"""Inputs for the kernels' tests, and their answers in float64. These tests need only torch, triton and pytest."""

import os
import random

import pytest
import torch

from quantgate.kernels import layout, ops

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu")


@pytest.fixture(autouse=True)
def no_fallback():
    """A variant that gave a wrong answer runs on the reference kernel, which would pass in its place."""
    yield
    assert ops.fallback(DEVICE) is None


def words_of(codes, bits):
    """Lay the codes out bit by bit, and read each 32 of those as a word."""
    stream = (codes.long()[:, None] >> torch.arange(bits)[:, None] & 1).flatten(0, 1)
    stream = torch.nn.functional.pad(stream, (0, 0, 0, -len(stream) % 32))
    return (stream.unflatten(0, (-1, 32)) << torch.arange(32)[:, None]).sum(1).int()


def draw_shape(seed):
    draw = random.Random(seed)
    return {
        "inputs": draw.choice([draw.randrange(1, 12) * 32, draw.randrange(1, 400)]),
        "outputs": draw.choice([draw.randrange(1, 200), 128]),
        "bits": draw.choice([4, 4, 8]),
        "group": draw.choice([32, 64, 128, -1]),
        "symmetric": draw.random() < 0.5,
        "shuffled": draw.random() < 0.25,
    }


def make_weight(dtype, inputs, outputs, bits=4, group=32, symmetric=False, shuffled=False):
    """An operand on the device, and the weights that it stands for."""
    torch.manual_seed(inputs * outputs)
    groups = torch.arange(inputs, dtype=torch.int32) // (group if group > 0 else inputs)
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    codes, zeros = (torch.randint(2**bits, (count, outputs)).byte() for count in (inputs, int(groups.max()) + 1))
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    scales = (torch.randn(zeros.shape) / 2**bits).half()
    weight = ((codes.double() - zeros[groups].double()) * scales.to(dtype)[groups].double()).to(dtype).double()
    parts = (part.to(DEVICE) for part in (words_of(codes, bits), scales, zeros, groups))
    return layout.prepare(*parts, bits), weight


def make_rows(dtype, rows, inputs):
    x = torch.randn(rows, inputs)
    x[:, inputs // 2] *= 100
    return x.to(DEVICE, dtype)


def assert_rounded_once(product, x, weight):
    """Half a step of the result's dtype, and fp32's error in the sum."""
    assert product.dtype == x.dtype
    x, found = x.cpu().double(), product.cpu().double()
    exact = x @ weight
    allowed = 0.501 * torch.finfo(product.dtype).eps * exact.abs() + 2e-6 * (x.abs() @ weight.abs()) + 1e-7
    wrong = ~((found - exact).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}"
