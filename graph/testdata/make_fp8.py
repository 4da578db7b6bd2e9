"""Write fp8.json, which says how PyTorch rounds to 8 bits, and what its scaled matmul makes of a linear layer."""

import hashlib
import json
import math
from pathlib import Path

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
Scaled = tuple[torch.Tensor, torch.Tensor]


def digest(dtype: torch.dtype) -> str:
    """Round every bf16 number within the format's range, in the order of their bits, and widen it to f32."""
    numbers = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).float()
    rounded = numbers[numbers.abs() <= torch.finfo(dtype).max].to(dtype).float()
    return hashlib.sha256(rounded.numpy().tobytes()).hexdigest()


def scaled(x: torch.Tensor, dtype: torch.dtype) -> Scaled:
    scale = torch.tensor(2.0 ** math.ceil(math.log2(x.abs().max().item() / torch.finfo(dtype).max)))
    return (x / scale).to(dtype), scale


def product(a: Scaled, b: Scaled) -> torch.Tensor:
    return torch._scaled_mm(a[0].contiguous(), b[0].t().contiguous().t(), a[1], b[1], out_dtype=torch.float32)


def spread(rows: int, columns: int, size: float) -> torch.Tensor:
    """The rows differ by up to 2^20, so that the last are subnormal in e4m3."""
    return (torch.randn(rows, columns) * size * torch.logspace(0, -20, rows, base=2)[:, None]).bfloat16().float()


def main() -> None:
    torch.manual_seed(0)
    x, w, dy = spread(9, 7, 3e3), spread(7, 5, 0.02), spread(9, 5, 1e-6)
    x8, w8, dy8 = scaled(x, E4M3), scaled(w, E4M3), scaled(dy, E5M2)
    tensors = {"x": x, "w": w, "dy": dy, "y": product(x8, w8)}
    tensors |= {"dx": product(dy8, (w8[0].t(), w8[1])), "dw": product((x8[0].t(), x8[1]), dy8)}
    facts = {
        "digests": {"e4m3": digest(E4M3), "e5m2": digest(E5M2)},
        "tensors": {name: t.bfloat16().flatten().tolist() for name, t in tensors.items()},
    }
    Path(__file__).with_name("fp8.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    main()
