"""Times our code in turns with a peer that does the same kind of work, so that the processor's speed cancels."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

Seconds = Callable[[], float]
"""Does some work, and says how long it took."""

# The passes that each method needs at least: forward alone, and forward and backward.
PASSES = {
    "none": (1, 0),
    "rfi": (1, 0),
    "rfi-classwise": (1, 0),
    "sodef": (1, 0),
    "antiadv": (1, 2),
    "tte": (10, 0),
    "hedge": (1, 20),
}
# SODEF's solver takes 20 steps of four slopes each.
SODEF_SLOPES = 80
SODEF_WIDTH = 64


def time_ratio(ours: Seconds, peer: Seconds, turns: int) -> float:
    """The median over pairs of calls: within a pair, a change in the machine's speed falls on both alike."""
    ratios = []
    for turn in range(turns):
        # The order alternates, so that drift and a warm cache favour neither.
        seconds = {side: side() for side in ((ours, peer) if turn % 2 else (peer, ours))}
        ratios.append(seconds[ours] / seconds[peer])
    return statistics.median(ratios)


def bare_prediction(defense: str, network: nn.Module, images: Tensor) -> None:
    """The arithmetic that a defence can't do without.

    A defence takes about as long as this on any processor. Against one forward pass it doesn't: what a backward pass
    or a small matrix product costs beside a convolution differs too much between them.
    """
    plain, with_gradient = PASSES[defense]
    for _ in range(plain):
        network(images)
    with torch.enable_grad():
        for _ in range(with_gradient):
            points = images.detach().requires_grad_()
            torch.autograd.grad(network(points).sum(), points)
    if defense == "sodef":
        state = images.new_ones(len(images), SODEF_WIDTH)
        weight = torch.eye(SODEF_WIDTH, device=images.device)
        for _ in range(SODEF_SLOPES):
            state = state + torch.addmm(state, state, weight).sin()


def small_training(device: torch.device, steps: int = 1000) -> None:
    """Adam on one small layer. As in SODEF's fit, the time goes to Python and not to arithmetic."""
    layer = nn.Linear(SODEF_WIDTH, SODEF_WIDTH, device=device)
    batch = torch.ones(32, SODEF_WIDTH, device=device)
    optimizer = torch.optim.Adam(layer.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        layer(batch).sin().square().mean().backward()
        optimizer.step()
