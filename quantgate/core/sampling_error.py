"""How far a mean of a few samples may lie from the true one."""

from math import pi, sqrt

import torch
from torch import Tensor

STEPS = 1 << 18


def t_quantile(probability: float, degrees: int) -> float:
    """Of Student's t, for a probability over one half. With t = √degrees · tan θ, θ has the density cos^(degrees-1)."""
    angles = (torch.arange(STEPS, dtype=torch.float64) + 0.5) * (pi / 2 / STEPS)
    mass = angles.cos().pow(degrees - 1).cumsum(0)
    return sqrt(degrees) * float(angles[torch.searchsorted(mass, (2 * probability - 1) * mass[-1])].tan())


def mean_and_margin(sums: Tensor, counts: Tensor, confidence: float) -> tuple[float, float]:
    """The mean over all tokens, and half its interval. Tokens of one window go together, so windows are the samples."""
    windows, mean = len(sums), sums.sum() / counts.sum()
    error = ((sums - mean * counts).square().sum() * windows / (windows - 1)).sqrt() / counts.sum()
    return float(mean), t_quantile((1 + confidence) / 2, windows - 1) * float(error)
