"""Writes the fixtures of rekindle-torch with real PyTorch, into the folder that is given."""

import argparse
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop, lr_scheduler

out = Path(sys.argv[1])
expected: dict[str, Tensor] = {}


def model() -> nn.Module:
    """Both biases have one shape, so shapes do not tell the parameters apart."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def train(net: nn.Module, optimizer: Optimizer, after_step: Callable[[], object], steps: range) -> None:
    """Each gradient is the cosine of its parameter times the step, which the tests can repeat."""
    for step in steps:
        for parameter in net.parameters():
            parameter.grad = (parameter.detach() * (step + 1)).cos()
        optimizer.step()
        after_step()


def go_on(name: str, net: nn.Module, optimizer: Optimizer, after_step: Callable[[], object]) -> None:
    train(net, optimizer, after_step, range(3, 6))
    expected.update({f"{name}/{key}": value.detach().clone() for key, value in net.named_parameters()})


def adamw() -> None:
    net = model()
    named = list(net.named_parameters())
    biases = {"params": [p for p in named if p[0].endswith("bias")], "weight_decay": 0}
    optimizer = AdamW([{"params": [p for p in named if p[0].endswith("weight")]}, biases], lr=0.05)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 10)
    train(net, optimizer, scheduler.step, range(3))
    content = {
        "model": {f"_orig_mod.module.{key}": value for key, value in net.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "epoch": 1,
        "args": argparse.Namespace(lr=0.05),
        "rng_state": torch.get_rng_state()[:8].clone(),
    }
    torch.save(content, out / "adamw.pt")
    go_on("adamw", net, optimizer, scheduler.step)


def sgd() -> None:
    """As Lightning nests it."""
    net = model()
    optimizer = SGD(net.parameters(), lr=0.1, momentum=0.9, dampening=0.2)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    train(net, optimizer, scheduler.step, range(3))
    content = {
        "global_step": 3,
        "state_dict": net.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict()],
    }
    torch.save(content, out / "sgd.pt", pickle_protocol=4)
    go_on("sgd", net, optimizer, scheduler.step)


def adam() -> None:
    """As a store of syvain-training-utils has it."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4))
    optimizer = Adam(reversed(list(net.parameters())), lr=0.05, weight_decay=0.1, amsgrad=True)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    train(net, optimizer, lambda: scheduler.step(1.0), range(3))
    run = {"experiment_slug": "moved", "run_id": "20260102-030405", "checkpoint_label": "warm"}
    content = {
        "version": 1,
        "checkpoint": run | {"global_step": 3, "curriculum_stage": 1, "curriculum_step": 2},
        "checkpoint_data": {
            "model_state_dict": net.state_dict(),
            "optimizer_state_dict": optimizer.state_dict(),
            "scheduler_state_dict": scheduler.state_dict(),
        },
    }
    key = "runs/20260102-030405/checkpoints/warm.pt"
    (out / "syvain" / key).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, out / "syvain" / key)
    pointer = {"version": 1, "checkpoint_key": f"runs/moved/{key}"}
    (out / "syvain/checkpoint-manifest-v1.json").write_text(json.dumps(pointer))
    go_on("adam", net, optimizer, lambda: scheduler.step(1.0))


def views() -> None:
    base = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = "float64 float16 bfloat16 float8_e4m3fn int64 int32 int16 uint8 uint32 bool"
    tensors = {name: base[0].to(getattr(torch, name)) for name in dtypes.split()} | {
        "base": base,
        "tied": base,
        "permuted": base.permute(2, 0, 1),
        "window": base[1, 1:, ::2],
        "repeated": base[0, :, 1:2].expand(3, 5),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "parameter": nn.Parameter(base[1] / 7),
    }
    torch.save(tensors, out / "views.pt")
    plain = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
    (out / "sharded").mkdir(exist_ok=True)
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(plain)}
    for shard in set(places.values()):
        save_file({name: plain[name] for name in plain if places[name] == shard}, out / "sharded" / shard)
    (out / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    plain["bool"] = plain["bool"].to(torch.uint8)
    expected.update({f"views/{name}": tensor for name, tensor in plain.items()})


def with_numpy() -> None:
    """A folder as accelerate leaves it, and files whose numbers are NumPy's."""
    net = nn.Linear(1, 2)
    optimizer = SGD(net.parameters(), lr=np.float64(0.25), weight_decay=float(np.float32(0.5)))
    parts = [lr_scheduler.ExponentialLR(optimizer, 0.5), lr_scheduler.ConstantLR(optimizer)]
    rest = {
        "optimizer": optimizer.state_dict(),
        "scheduler": lr_scheduler.ChainedScheduler(parts).state_dict(),
    }
    numbers = {"step": np.int64(200), "loss": np.float32(-1.5), "epoch": np.int32(-2), "done": np.True_}
    for protocol in (2, 4):
        torch.save(
            {"model": net.state_dict()} | rest | numbers,
            out / f"numpy{protocol}.pt",
            pickle_protocol=protocol,
        )
    (out / "accelerate").mkdir(exist_ok=True)
    for name, content in ({"pytorch_model": net.state_dict()} | rest).items():
        torch.save(content, out / f"accelerate/{name}.bin")
    (out / "accelerate/trainer_state.json").write_text(json.dumps({"global_step": 200, "loss": torch.nan}))


def awkward() -> None:
    layer = nn.Linear(1, 1)
    weights = layer.state_dict()
    torch.save({"generator": weights, "critic": {"other": torch.ones(1)}}, out / "two_models.pt")
    torch.save({"model": weights, "optimizer": RMSprop(layer.parameters()).state_dict()}, out / "rmsprop.pt")
    torch.save(weights, out / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(layer, out / "whole_model.pt")
    torch.save({"model": layer, "ema": weights}, out / "model_and_average.pt")
    torch.save({"model": layer, "loss": torch.ones(()), "best": torch.ones(())}, out / "model_and_losses.pt")
    # Only the outline of a TorchScript file, since a real one holds PyTorch's source and its path.
    with zipfile.ZipFile(out / "script.pt", "w", zipfile.ZIP_DEFLATED) as program:
        for name in ("data.pkl", "constants.pkl"):
            program.writestr(f"script/{name}", b"\x80\x02).")
    torch.save({"codes": torch.ones(1, dtype=torch.int8)}, out / "int8.pt")
    torch.save({"weight": torch.tensor([torch.nan])}, out / "diverged.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(weights, out / "no_crc.pt")


for write in (adamw, sgd, adam, views, with_numpy, awkward):
    write()
save_file(expected, out / "expected.safetensors")
