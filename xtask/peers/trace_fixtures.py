"""Writes the fixtures of rekindle-repro into the folder that is given.

The arguments are described by tritonparse itself. The events around them are made up, since a real
launch needs a GPU.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from tritonparse import structured_logging as tracer

out = Path(sys.argv[1]).resolve()
SCALE = """\
    @triton.heuristics({"BLOCK": lambda arguments: 4})
    @triton.jit(do_not_specialize=["factor"])
    def scale_kernel(
        source, rows, out, factor, floor, bias, STEPS: tl.constexpr, DTYPE: tl.constexpr,
        NEGATE: tl.constexpr, BLOCK: tl.constexpr,
    ):
        \"\"\"out[i] = source[rows[i]] * factor.

A line that is not indented, with a bracket: (
        \"\"\"
        row, columns = tl.program_id(0), tl.arange(0, BLOCK)
        values = tl.load(source + tl.load(rows + row) * STEPS[0] + columns * STEPS[1]).to(DTYPE)
        values = tl.maximum(values * factor, floor)
        if bias is not None:
            values += tl.load(bias + columns)
        tl.store(out + row * BLOCK + columns, -values if NEGATE else values)
"""
COPY = """\
import triton
import triton.language as tl
from my_project import settings

settings.load("/the/machine/that/was/traced")
TWO = tl.constexpr(2)


@triton.jit
def doubled(values):
    return values * TWO


@triton.autotune(configs=settings.CONFIGS, key=[])
@triton.jit
def copy_kernel(source, out):
    out.store([0, 0], doubled(source.load([0, 0])))
"""


def describe(arguments: dict[str, Any], statistics: bool = False, blobs: bool = False) -> object:
    tracer.TRITONPARSE_MORE_TENSOR_INFORMATION = statistics
    tracer.TRITONPARSE_SAVE_TENSOR_BLOBS = tracer._save_blobs_for_current_launch = blobs
    return tracer.convert(tracer.extract_arg_info(arguments))


def compilation(name: str, code: str, **source: int) -> dict[str, Any]:
    payload = {"metadata": {"hash": name, "name": name}, "python_source": {"code": code, **source}}
    return {"event_type": "compilation", "payload": payload}


def launch(name: str, grid: list[int], arguments: object) -> dict[str, Any]:
    metadata = {"hash": name, "num_warps": 2, "num_stages": 3, "num_ctas": 1, "maxnreg": None}
    event = {"event_type": "launch", "name": name, "grid": grid}
    return event | {"compilation_metadata": metadata, "extracted_args": arguments}


def main() -> None:
    tracer.TENSOR_BLOB_MANAGER = tracer.TensorBlobManager(str(out))
    memory = torch.arange(64.0)
    scale = {
        "source": memory[8:28].view(4, 5).t(),
        "rows": torch.tensor([4, 0, 2]),
        "out": memory[40:52].view(3, 4),
        "factor": 0.5,
        "floor": float("-inf"),
        "bias": torch.full((4,), 100, dtype=torch.float16),
        "STEPS": (1, 5),
        "DTYPE": tl.float32,
        "NEGATE": True,
        "BLOCK": 4,
    }
    odd = scale | {"bias": None, "rows": torch.tensor([1], dtype=torch.int32).expand(3), "NEGATE": False}
    tiles = {
        name: TensorDescriptor.from_tensor(torch.full((8, 8), 3.0), [8, 8]) for name in ("source", "out")
    }
    events = [
        compilation("scale_kernel", SCALE),
        launch("scale_kernel", [3], describe(scale)),
        launch("scale_kernel", [3], describe(scale, statistics=True)),
        launch("scale_kernel", [3], describe(scale, blobs=True)),
        launch("scale_kernel", [1, 1], describe(odd, statistics=True)),
        compilation("copy_kernel", COPY, function_start_line=14),
        launch("copy_kernel", [1], describe(tiles, statistics=True)),
    ]
    text = "".join(json.dumps(event) + "\n" for event in events)
    (out / "trace.ndjson").write_text(text.replace(str(out), "/traced"))


if __name__ == "__main__":
    main()
