"""PyTorch with fused Adam, channels-last images, and all data decoded into tensors beforehand."""

import itertools

import torch
from torch import nn

from benchmarks import tasks
from benchmarks.subjects import run_rounds


class _SpatialSoftmax(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("grid", torch.cartesian_prod(*[torch.linspace(-1, 1, 9)] * 2))

    def forward(self, feature_maps: torch.Tensor) -> torch.Tensor:
        return (feature_maps.flatten(2).softmax(-1) @ self.grid).flatten(1)


def create_network(name: str) -> nn.Module:
    if name == "mlp":
        hidden_layers = [nn.Linear(32, 256), nn.ReLU(True), nn.Linear(256, 256), nn.ReLU(True)]
        return nn.Sequential(*hidden_layers, nn.Linear(256, 7))
    modules = []
    width = 3
    if name == "wide_conv":
        for channels, stride in tasks.WIDE_CONVOLUTIONS:
            convolution = nn.Conv2d(width, channels, 3, stride, 1, bias=False)
            modules += [convolution, nn.BatchNorm2d(channels), nn.ReLU(True)]
            width = channels
        return nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2))
    for size, stride in tasks.POSE_CONVOLUTIONS:
        convolution = nn.Conv2d(width, 32, size, stride, bias=False)
        modules += [convolution, nn.GroupNorm(1, 32), nn.ReLU(True)]
        width = 32
    modules.append(_SpatialSoftmax())
    for width in (64, 100):
        modules += [nn.Linear(width, 100), nn.LayerNorm(100), nn.ReLU(True)]
    return nn.Sequential(*modules, nn.Linear(100, 2))


def train(directory: str, name: str, bfloat16: bool = False) -> None:
    from benchmarks.record_arrays import load_arrays  # GPU hosts may not have tfrecord.

    task = tasks.TASKS[name]
    xs, ys = map(torch.from_numpy, load_arrays(directory, task))
    model = create_network(name).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    epochs = (torch.randperm(len(xs)).split(tasks.BATCH_SIZE) for _ in itertools.count())
    batches = itertools.chain.from_iterable(epochs)

    def run_round() -> None:
        for indices in itertools.islice(batches, task.steps_per_round):
            x = xs.index_select(0, indices)
            x = x.permute(0, 3, 1, 2) / 255 if task.has_images else x
            optimizer.zero_grad()
            if bfloat16:
                with torch.autocast("cpu", torch.bfloat16):
                    outputs = model(x).float()
            else:
                outputs = model(x)
            nn.functional.mse_loss(outputs, ys.index_select(0, indices)).backward()
            optimizer.step()

    run_rounds(run_round, task.steps_per_round)
