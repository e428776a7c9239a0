"""A test of whether samples follow a distribution."""

import torch

SIGNIFICANCE = 1e-4
_LEAST_EXPECTED = 5


def p_value(outcomes, probabilities):
    """Of Pearson's chi-squared test, with the rare outcomes pooled. One that is impossible gives 0."""
    expected = probabilities.double().cpu() * len(outcomes)
    observed = outcomes.cpu().bincount(minlength=len(expected))
    if observed[expected == 0].any():
        return 0.0
    cells = torch.arange(len(expected)).where(expected >= _LEAST_EXPECTED, expected.argmin())
    observed, expected = (cells.bincount(counts.double()) for counts in (observed, expected))
    terms = ((observed - expected) ** 2 / expected)[expected > 0]
    return torch.special.gammaincc(terms.new_tensor((len(terms) - 1) / 2), terms.sum() / 2).item()
