"""PyTorch with device-resident data: eager, or compiled and captured in a CUDA graph."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks import train_torch
from benchmarks.devices import tasks
from benchmarks.devices.tasks import Task
from benchmarks.subjects import run_rounds

# Kernel launches limit eager steps of these networks on a GPU, so a full round would take seconds.
_EAGER_GPU_EPOCHS_PER_ROUND = {"mlp": 2, "pose": 2}
# Fused Adam runs one CUDA block per 65,536 elements, which leaves most of a GPU idle on these.
_COMPILED_OPTIMIZER_TASKS = ("mlp", "pose")


def _create_normalized_convolution(
    input_channels: int, output_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    padding = kernel_size // 2
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(output_channels, tasks.NORM_EPSILON, 1 - tasks.BATCH_NORM_MOMENTUM),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, input_channels: int, output_channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _create_normalized_convolution(input_channels, output_channels, 3, stride),
            nn.ReLU(inplace=True),
            _create_normalized_convolution(output_channels, output_channels, 3, 1),
        )
        self.shortcut = (
            _create_normalized_convolution(input_channels, output_channels, 1, stride)
            if stride > 1
            else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.residual(x).add_(self.shortcut(x)).relu_()


class _ImageInput(nn.Module):
    """Converts uint8 NHWC images to channels-last NCHW, and scales or centers them."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.compute_dtype = getattr(torch, task.precision)
        self.subtracts_mean = task.name == "pose"  # SpatialSoftmaxTower centers and does not scale.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = images.permute(0, 3, 1, 2).to(self.compute_dtype)
        return x - x.mean((1, 2, 3), keepdim=True) if self.subtracts_mean else x / 255


def _create_resnet18(task: Task) -> nn.Module:
    stem = _create_normalized_convolution(3, 64, 7, 2)
    modules = [_ImageInput(task), stem, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    input_channels = 64
    for output_channels, stride in tasks.RESNET_BLOCKS:
        modules.append(_ResidualBlock(input_channels, output_channels, stride))
        input_channels = output_channels
    head = nn.Linear(input_channels, task.label_size)
    return nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


class _EncoderLayer(nn.Module):
    """Unlike nn.TransformerEncoderLayer, it applies dropout to the residual branches only."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, tasks.NORM_EPSILON)
        self.input_projection = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, tasks.NORM_EPSILON),
            nn.Linear(width, tasks.TRANSFORMER_MLP_WIDTH),
            nn.GELU(),
            nn.Linear(tasks.TRANSFORMER_MLP_WIDTH, width),
        )
        self.dropout = nn.Dropout(tasks.TRANSFORMER_DROPOUT_RATE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections = self.input_projection(self.attention_norm(x))
        projections = projections.unflatten(-1, (3, tasks.TRANSFORMER_HEAD_COUNT, -1))
        query, key, value = (projection.transpose(1, 2) for projection in projections.unbind(2))
        attention_output = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.dropout(self.output_projection(attention_output.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class _Transformer(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        token_count, token_size = task.input_shape
        width = tasks.TRANSFORMER_WIDTH
        self.embedding = nn.Linear(token_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(token_count, width))
        self.encoder = nn.Sequential(
            *(_EncoderLayer(width) for _ in range(tasks.TRANSFORMER_LAYER_COUNT))
        )
        self.head = nn.Linear(width, task.label_size)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        x = x + self.positions.to(x.dtype)  # Otherwise the residual stream is promoted to float32.
        return self.head(self.encoder(x).mean(1))


def create_network(task: Task) -> nn.Module:
    """Returns the network of `task`. It takes unscaled inputs, and images as NHWC."""
    if task.name == "resnet18":
        return _create_resnet18(task)
    if task.name == "transformer":
        return _Transformer(task)
    network = train_torch.create_network(task.name)
    return nn.Sequential(_ImageInput(task), network) if task.name == "pose" else network


def train(directory: str, task_name: str, platform: str, compiled: bool = False) -> None:
    task = tasks.get_task(task_name, platform)
    is_gpu = platform == "gpu"
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    run_epoch = _create_epoch_function(task, "cuda" if is_gpu else "cpu", compiled)
    epoch_count = task.epochs_per_round
    if is_gpu and compiled:
        run_epoch = _capture_cuda_graph(run_epoch)
    elif is_gpu:
        epoch_count = _EAGER_GPU_EPOCHS_PER_ROUND.get(task.name, epoch_count)

    def run_round() -> None:
        for _ in range(epoch_count):
            loss = run_epoch()
        tasks.require_finite_loss(loss.item())  # The copy waits for all earlier work on the stream.

    run_rounds(run_round, epoch_count * task.batch_count)


def _create_epoch_function(task: Task, device: str, compiled: bool) -> Callable[[], torch.Tensor]:
    """Returns a function that runs one step on each batch of the pool and returns the last loss."""
    arrays = tasks.create_batch_pool(task)
    batches = list(zip(*(torch.from_numpy(array).to(device) for array in arrays), strict=True))
    network = create_network(task).to(device, memory_format=torch.channels_last)
    compiles_optimizer = compiled and task.name in _COMPILED_OPTIMIZER_TASKS
    optimizer = torch.optim.Adam(
        network.parameters(),
        tasks.LEARNING_RATE,
        eps=tasks.ADAM_EPSILON,
        foreach=compiles_optimizer,
        fused=not compiles_optimizer,
        capturable=compiled and device == "cuda",
    )
    uses_autocast = task.precision == "bfloat16"

    def compute_loss(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # CUDA graphs do not support autocast's weight cache.
        with torch.autocast(device, torch.bfloat16, enabled=uses_autocast, cache_enabled=False):
            outputs = network(inputs)
        return nn.functional.mse_loss(outputs.float(), labels)

    def apply_gradients() -> None:
        optimizer.step()

    if compiled:
        compute_loss = torch.compile(compute_loss, fullgraph=True, dynamic=False)
    if compiles_optimizer:
        apply_gradients = torch.compile(apply_gradients, dynamic=False)

    def run_epoch() -> torch.Tensor:
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = compute_loss(inputs, labels)
            loss.backward()
            apply_gradients()
        return loss.detach()

    return run_epoch


def _capture_cuda_graph(run_epoch: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Returns a function that replays `run_epoch`, optimizer included, with one graph launch.

    mode="reduce-overhead" would instead launch several graphs and copy the inputs in each step.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_epoch()  # Compilation, autotuning and the creation of Adam's state precede capture.
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = run_epoch()

    # The graph stores only addresses. This argument keeps the weights, state and pool allocated.
    def replay_graph(_tensor_owner: Callable = run_epoch) -> torch.Tensor:
        graph.replay()
        return loss

    return replay_graph
