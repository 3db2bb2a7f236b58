"""Runs scripts of `rekindle repro` in Triton's interpreter, and compares with plain PyTorch."""

import importlib.util
import os
import sys
from typing import Any

import torch


def matmul(before: dict[str, Any], after: dict[str, Any]) -> None:
    a, b, c = (name if name in before else f"{name}_ptr" for name in "abc")
    expected = (before[a].float() @ before[b].float()).half()
    torch.testing.assert_close(after[c], expected, rtol=2e-3, atol=2e-3)


def fused_op(before: dict[str, Any], after: dict[str, Any]) -> None:
    expected = before["a_ptr"] * before["b_ptr"] * before["scale_factor"] + before["c_ptr"]
    expected = expected.relu() if before["ACTIVATION"] == "relu" else expected
    torch.testing.assert_close(after["output_ptr"], expected)


def scale(before: dict[str, Any], after: dict[str, Any]) -> None:
    source, rows, out = after["source"], before["rows"], after["out"]
    assert source.stride() == (1, 5) and out.data_ptr() - source.data_ptr() == 32 * 4, "the layout is lost"
    if before["bias"] is None:
        assert rows.stride() == (0,) and rows.tolist() == [1, 1, 1]
        torch.testing.assert_close(out[0], source[1] / 2)
        return
    torch.testing.assert_close(out, -(source[rows] / 2 + before["bias"]))
    if before["notes"] == []:
        assert source.t().flatten().tolist() == list(range(8, 28)) and rows.tolist() == [4, 0, 2]
    elif "statistics" in before["notes"][0]:
        assert 8 <= source.min() < source.max() <= 27 and before["bias"].tolist() == [100] * 4


def copy(_: dict[str, Any], after: dict[str, Any]) -> None:
    torch.testing.assert_close(after["out"].base, torch.full((8, 8), 6.0))


def check(path: str) -> None:
    spec = importlib.util.spec_from_file_location("script", path)
    assert spec and spec.loader
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    before, after = script.traced_arguments(), script.traced_arguments()
    script.traced_launch(after)
    checks = {f"{check.__name__}_kernel": check for check in (matmul, fused_op, scale, copy)}
    checks[script.TRACED_KERNEL.fn.__name__](before | {"notes": script.NOT_IN_THE_TRACE}, after)


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    for path in sys.argv[1:]:
        check(path)
