"""ONNX Runtime on the same pose network, as PyTorch exports it."""

import io

import onnxruntime
import torch

from benchmarks.latency import create_example, report_latency
from benchmarks.train_torch import create_network


class _ImageInput(torch.nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2) / 255


def predict(_: str, name: str, batch_size: int, quantile: float) -> None:
    x = create_example(name, batch_size)
    buffer = io.BytesIO()
    model = torch.nn.Sequential(_ImageInput(), create_network(name)).eval()
    torch.onnx.export(model, (torch.from_numpy(x),), buffer, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(buffer.getvalue())
    report_latency(lambda: session.run(None, {"x": x}), quantile)
