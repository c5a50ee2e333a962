"""Newton-Schulz as a polynomial of a float64 SVD, and Muon on top of it."""

import math

import torch

SIMPLE = [(3.4445, -4.7750, 2.0315)] * 5


def polynomial(values, coefficients):
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return values


def bound(coefficients):
    """The largest singular value that the steps can give."""
    return float(polynomial(torch.linspace(0, 1, 100001, dtype=torch.float64), coefficients).abs().max())


def orthogonalized(x, coefficients):
    u, values, vh = torch.linalg.svd(x.detach().cpu().double(), full_matrices=False)
    return u * polynomial(values / values.norm(dim=-1, keepdim=True), coefficients).unsqueeze(-2) @ vh


def with_spectrum(values, columns):
    u, v = (torch.linalg.qr(torch.randn(size, len(values), dtype=torch.float64)).Q for size in (len(values), columns))
    return (u * values @ v.T).float()


def error(got, expected):
    """The relative error of the worst matrix."""
    got, expected = (torch.atleast_2d(tensor.detach().cpu().double()) for tensor in (got, expected))
    assert got.shape == expected.shape
    return float(((got - expected).norm(dim=(-2, -1)) / expected.norm(dim=(-2, -1))).max())


def muon_change(start, gradients, splits=None, lr=0.02, weight_decay=0.1, momentum=0.95):
    """How far Muon's steps move a parameter."""
    weights = start = start.detach().cpu().double()
    average, splits = torch.zeros_like(start), splits or [start.shape[-2]]
    owners = torch.tensor([part for part, size in enumerate(splits) for _ in range(size)])
    owners = owners.repeat(start.shape[-2] // sum(splits))
    for gradient in (gradient.cpu().double() for gradient in gradients):
        average = momentum * average + (1 - momentum) * gradient
        direction = momentum * average + (1 - momentum) * gradient
        weights = weights * (1 - lr * weight_decay)
        for part in range(len(splits)):
            matrix = direction[..., owners == part, :]
            gain = math.sqrt(max(1, matrix.shape[-2] / matrix.shape[-1]))
            weights[..., owners == part, :] -= lr * gain * orthogonalized(matrix, SIMPLE)
    return weights - start
