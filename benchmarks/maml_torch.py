"""torch.func.vmap over the tasks, with a functional network and fused Adam."""

import math

import torch
from torch import nn

from benchmarks.maml_task import (
    INNER_LEARNING_RATE,
    KERNEL_SHAPES,
    SHOT_COUNT,
    STEPS_PER_ROUND,
    TASK_COUNT,
)
from benchmarks.subjects import run_rounds


def _compute_loss(weights: list, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for index in range(0, len(weights), 2):
        x = nn.functional.linear(x.relu() if index else x, *weights[index : index + 2])
    return nn.functional.mse_loss(x, y)


def _compute_task_loss(weights: list, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    gradients = torch.func.grad(_compute_loss)(weights, x[:SHOT_COUNT], y[:SHOT_COUNT])
    adapted_weights = [w - INNER_LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)]
    return _compute_loss(adapted_weights, x[SHOT_COUNT:], y[SHOT_COUNT:])


def train(directory: str, compiled: bool = False) -> None:
    weights = [weight for size in KERNEL_SHAPES for weight in nn.Linear(*size).parameters()]
    optimizer = torch.optim.Adam(weights, fused=True)
    compute_task_losses = torch.func.vmap(_compute_task_loss, (None, 0, 0))
    compute_task_losses = torch.compile(compute_task_losses) if compiled else compute_task_losses

    def run_round() -> None:
        for _ in range(STEPS_PER_ROUND):
            amplitude = torch.empty(TASK_COUNT, 1, 1).uniform_(0.1, 5)
            x = torch.empty(TASK_COUNT, 2 * SHOT_COUNT, 1).uniform_(-5, 5)
            y = amplitude * torch.sin(x - math.pi * torch.rand(TASK_COUNT, 1, 1))
            optimizer.zero_grad()
            compute_task_losses(weights, x, y).mean().backward()
            optimizer.step()

    run_rounds(run_round, STEPS_PER_ROUND)
