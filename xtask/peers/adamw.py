"""Times a step of PyTorch's fused AdamW on 30 M parameters, once for each line of input."""

import sys
import time

import torch


def main() -> None:
    torch.set_num_threads(2)
    parameters = [torch.nn.Parameter(torch.rand(500_000) - 0.5) for _ in range(60)]
    for parameter in parameters:
        parameter.grad = 2 * torch.rand_like(parameter) - 1
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, fused=True)
    print("ready", flush=True)
    for _ in sys.stdin:
        optimizer.step()
        started = time.perf_counter()
        optimizer.step()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
