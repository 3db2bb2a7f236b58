import gzip
import io
import os
import sys
from pathlib import Path
from typing import Any

import torch


def traced_device(traced: str) -> str:
    """A device of the kind that was traced, or the CPU for Triton's interpreter."""
    kind = torch.device(traced).type
    if kind == "cpu" or os.environ.get("TRITON_INTERPRET") == "1":
        return "cpu"
    if not getattr(torch, kind).is_available():
        sys.exit(f"There is no {kind} device here. Set TRITON_INTERPRET=1 to run this on the CPU.")
    return str(kind)


def traced_storage(size: int, device: str) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=traced_device(device))


def traced_view(
    storage: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage.untyped_storage(), offset, shape, stride)


def fill_with(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # Along a stride of 0 there is only one element to write.
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())
    if tensor.element_size() == 1 and values.dtype == tensor.dtype:
        tensor, values = tensor.view(torch.uint8), values.view(torch.uint8)
    tensor[once].copy_(values[once])


def fill_from_blob(tensor: torch.Tensor, path: str) -> None:
    """The file may also lie beside this script."""
    beside = Path(__file__).with_name(Path(path).name)
    data = (beside if beside.exists() else Path(path)).read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    fill_with(tensor, torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


def normal_like(tensor: torch.Tensor) -> torch.Tensor:
    """Drawn on the CPU, so that the seed gives the same values for every device."""
    shape = [min(size, 1) if tensor.stride(dim) == 0 else size for dim, size in enumerate(tensor.shape)]
    return torch.randn(shape, dtype=torch.float64)


def fill_from_statistics(tensor: torch.Tensor, low: float, high: float, mean: float, std: float) -> None:
    values = (normal_like(tensor) * std + mean).clamp(low, high)
    if not tensor.is_floating_point() and not tensor.is_complex():
        values = values.round()
        if tensor.dtype != torch.bool:
            # As a float, the largest integer may have been rounded up past the dtype.
            values = values.clamp(max=float(torch.iinfo(tensor.dtype).max + 1) * (1 - 2**-53))
    fill_with(tensor, values)


def fill_with_made_up_values(tensor: torch.Tensor) -> None:
    """Integers wider than a byte stay 0, since they may be indices."""
    if "float4" in str(tensor.dtype):
        tensor = tensor.view(torch.uint8)
    if tensor.is_floating_point() or tensor.is_complex():
        fill_with(tensor, normal_like(tensor))
    elif tensor.element_size() == 1:
        fill_with(tensor, normal_like(tensor) > 0)


def print_tensors(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.numel() and "float4" not in str(value.dtype):
            # The copy waits for the kernel, so that its errors show here.
            values = value.cpu().to(torch.complex128).real
            low, high, odd = values.min(), values.max(), (~values.isfinite()).sum()
            print(f"{name}: from {low:.6g} to {high:.6g}, mean {values.mean():.6g}, {odd} not finite")
