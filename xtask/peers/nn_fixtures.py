"""Writes PyTorch's values and gradients for the tests of `rekindle-nn`, and a GPT's loss curve.

Run it from the workspace's root, with the interpreter that `cargo xtask bench step` installs.
"""

from collections.abc import Callable
from functools import partial

import torch
from gpt import Gpt
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

OPERATIONS = "crates/rekindle-nn/tests/fixtures/pytorch.safetensors"
LOSS_CURVE = "crates/rekindle/tests/fixtures/pytorch-gpt.safetensors"
MUON = "crates/rekindle-train/tests/fixtures/muon.safetensors"
HIDDEN = float("-inf")

fixtures: dict[str, Tensor] = {}


def random(*shape: int, scale: float = 1.0) -> Tensor:
    """Exact in both dtypes, so that one copy serves them."""
    return (scale * torch.randn(shape)).bfloat16()


def record(name: str, operation: Callable[..., Tensor], inputs: list[Tensor], *constants: Tensor) -> None:
    """`inputs` get a gradient, and `constants` follow them as arguments."""
    for kind, tensors in [("input", inputs), ("constant", list(constants))]:
        for index, tensor in enumerate(tensors):
            fixtures[f"{name}/{kind}{index}"] = tensor.clone()
    for label, dtype in [("f32", torch.float32), ("bf16", torch.bfloat16)]:
        leaves = [tensor.to(dtype).clone().requires_grad_() for tensor in inputs]
        given = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in constants]
        output = operation(*leaves, *given)
        output.backward(fixtures.setdefault(f"{name}/cotangent", random(*output.shape)).to(dtype))
        fixtures[f"{name}/{label}/output"] = output.detach().contiguous()
        for index, leaf in enumerate(leaves):
            fixtures[f"{name}/{label}/gradient{index}"] = leaf.grad.contiguous()


def rope_halves(xs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = xs.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def rope_neighbours(xs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = xs[..., 0::2], xs[..., 1::2]
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
    if mask is not None and mask.dtype == torch.uint8:
        mask = mask.bool()
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=0.4, enable_gqa=True
    )


def attend_with_cache(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    return attend(q, k, v, torch.ones(queries, keys, dtype=torch.uint8).tril(keys - queries))


def attend_capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (2 * (0.4 * q @ k.mT / 2).tanh()).softmax(-1) @ v


def lora(xs: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(xs, weight, bias) + 3 / 2 * (xs @ down.T @ up.T)


def layers() -> None:
    record("linear", functional.linear, [random(2, 3, 7), random(5, 7), random(5)])
    record("linear, no bias", functional.linear, [random(7), random(5, 7)])
    record("linear, empty", functional.linear, [random(0, 7), random(5, 7), random(5)])
    record("lora", lora, [random(3, 7), random(2, 7), random(5, 2)], random(5, 7), random(5))
    rows = torch.tensor([[4, 0, 4], [2, 4, 0]])
    record("embedding", lambda table, rows: functional.embedding(rows, table), [random(5, 3)], rows)
    record(
        "embedding, empty", lambda table, rows: functional.embedding(rows, table), [random(5, 3)], rows[:0]
    )
    for name, count in [("", 3), (", empty", 0)]:
        inputs = [random(count, 37) + 2, random(37), random(37)]
        record(f"layer_norm{name}", lambda xs, *rest: functional.layer_norm(xs, [37], *rest, 1e-5), inputs)
        record(f"rms_norm{name}", lambda xs, weight: functional.rms_norm(xs, [37], weight, 1e-5), inputs[:2])


def activations() -> None:
    xs = torch.cat([random(2, 19, scale=3), torch.tensor([[-100.0, 0, 100]] * 2).bfloat16()], 1)
    record("gelu", lambda xs: functional.gelu(xs, approximate="tanh"), [xs])
    record("gelu, empty", lambda xs: functional.gelu(xs, approximate="tanh"), [xs[:0]])
    record("gelu_erf", functional.gelu, [xs])
    record("silu", functional.silu, [xs])
    record("swiglu", lambda xs: functional.silu(xs[:, :11]) * xs[:, 11:], [xs])
    record("softmax", lambda xs: xs.softmax(1), [random(2, 5, 3, scale=3)])
    scores = random(3, 35, scale=3)
    scores[0, 5:] = HIDDEN
    record("softmax_last_dim", lambda xs: xs.softmax(-1), [scores])
    record("softmax_last_dim, empty", lambda xs: xs.softmax(-1), [scores[:0]])


def attention() -> None:
    record("rope", rope_halves, [random(2, 3, 5, 6)], random(5, 3), random(5, 3))
    record("rope, empty", rope_halves, [random(0, 3, 5, 6)], random(5, 3), random(5, 3))
    record("rope_i", rope_neighbours, [random(2, 3, 5, 6)], random(2, 5, 3), random(2, 5, 3))
    grouped = [random(2, 4, 5, 3), random(2, 2, 5, 3), random(2, 2, 5, 3)]
    record("sdpa, causal", lambda *inputs: attend(*inputs, causal=True), grouped)
    record("sdpa, empty", lambda *inputs: attend(*inputs, causal=True), [part[:0] for part in grouped])
    longer = [random(2, 2, 3, 5), random(2, 2, 7, 5), random(2, 2, 7, 3)]
    record("sdpa, cache", attend_with_cache, longer)
    record("sdpa, capped", attend_capped, longer)
    added = random(2, 1, 3, 7)
    record("sdpa, learnt mask", attend, [*longer, added.clone()])
    added[0, 0, 1] = HIDDEN
    added[1, 0, :, 4:] = HIDDEN
    record("sdpa, fully masked row", attend, longer, added)
    keep = torch.tensor([[1, 1, 0, 1, 0, 0, 0], [0] * 7], dtype=torch.uint8)
    record("sdpa, padding", attend, longer, keep.view(2, 1, 1, 7))


def losses() -> None:
    labels = torch.tensor([3, -100, 0, 36, 3])
    logits = random(5, 37, scale=3)
    record("cross_entropy", functional.cross_entropy, [logits], labels)
    record("cross_entropy, empty", functional.cross_entropy, [logits[:0]], labels[:0])
    record("cross_entropy, all ignored", functional.cross_entropy, [logits[1:2]], labels[1:2])

    def smoothed(hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        logits = functional.linear(hidden, weight, bias)
        return functional.cross_entropy(logits, labels, ignore_index=3, label_smoothing=0.1)

    head = [random(5, 7), random(37, 7, scale=0.5), random(37)]
    record("head", smoothed, head, labels.clamp(min=1))
    record("head, unfused", smoothed, head, labels.clamp(min=1))


def images() -> None:
    image = random(2, 2, 5, 7)
    image[0, 0, :2, :2] = 3  # a tie
    record("max_pool2d", lambda xs: functional.max_pool2d(xs, 2), [image])
    record("max_pool2d, overlapping", lambda xs: functional.max_pool2d(xs, (3, 2), (1, 2)), [image])
    record("max_pool2d, empty", lambda xs: functional.max_pool2d(xs, 2), [image[:0]])
    record("avg_pool2d", lambda xs: functional.avg_pool2d(xs, 2), [image])
    record("avg_pool2d, overlapping", lambda xs: functional.avg_pool2d(xs, (3, 2), (1, 2)), [image])
    record("upsample", lambda xs: functional.interpolate(xs, (12, 4)), [image])
    inputs = [random(2, 2, 6, 7), random(3, 2, 3, 3), random(3)]
    record("conv2d, stride", lambda *inputs: functional.conv2d(*inputs, stride=2, padding=1), inputs)
    record("conv2d, empty", functional.conv2d, [inputs[0][:0], *inputs[1:]])
    inputs = [random(2, 4, 7, 6), random(6, 2, 2, 3)]
    settings = {"stride": 3, "padding": 2, "dilation": 2, "groups": 2}
    record("conv2d, groups", lambda *inputs: functional.conv2d(*inputs, **settings), inputs)


def attention_patterns() -> None:
    grouped = [random(2, 4, 6, 3), random(2, 2, 6, 3), random(2, 2, 6, 3)]
    distance = torch.arange(6)[:, None] - torch.arange(6)
    record("window", lambda q, k, v: attend(q, k, v, distance.abs() < 3), grouped)
    record("window, causal", lambda q, k, v: attend(q, k, v, (distance >= 0) & (distance < 3)), grouped)

    def packed(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        return attend(q, k, v, (ids[:, None, :, None] == ids[:, None, None, :]) & (distance >= 0))

    record("documents", packed, grouped, torch.tensor([[0, 0, 1, 1, 1, 2], [5, 5, 5, 5, 5, 5]]))
    keep = torch.tensor([[1, 1, 1, 0, 0, 0], [1] * 6]).view(2, 1, 1, 6)
    record("sdpa, integer mask", lambda q, k, v, mask: attend(q, k, v, mask.bool()), grouped, keep)


def loss_options() -> None:
    labels = torch.tensor([3, -100, 0, 10, 3])
    logits = random(5, 11, scale=3)
    weights = random(11).abs()
    for reduction in ["sum", "none"]:
        record(f"loss, {reduction}", partial(functional.cross_entropy, reduction=reduction), [logits], labels)
    smoothed = partial(functional.cross_entropy, label_smoothing=0.1)
    record("loss, weights", smoothed, [logits], labels, weights)
    record("loss, soft", smoothed, [logits], random(5, 11).softmax(-1), weights)
    record("mse", functional.mse_loss, [logits], random(5, 11))

    binary = functional.binary_cross_entropy_with_logits
    extreme = torch.cat([logits, torch.tensor([[-100.0, 0, 17, 100]] * 5).bfloat16()], 1)
    targets = torch.rand(5, 15).bfloat16()
    record("binary", binary, [extreme], targets)
    record(
        "binary, weights",
        lambda logits, targets, weights: binary(logits, targets, pos_weight=weights, reduction="none"),
        [extreme],
        targets,
        random(15).abs(),
    )
    record("log_softmax", lambda xs: xs.log_softmax(-1), [logits])
    record("sigmoid", torch.sigmoid, [extreme])
    record("tanh", torch.tanh, [extreme])
    record("softplus", functional.softplus, [extreme])
    record("sum_last_dim", lambda xs: xs.sum(-1), [logits])


def signals() -> None:
    image = random(2, 2, 5, 7)
    record("max_pool2d, padding", lambda xs: functional.max_pool2d(xs, 3, 2, 1), [image - 5])
    record("avg_pool2d, padding", lambda xs: functional.avg_pool2d(xs, 3, 2, 1), [image])
    record("adaptive_avg_pool2d", lambda xs: functional.adaptive_avg_pool2d(xs, (3, 4)), [image])
    signal = random(3, 4, 9)
    record("upsample1d", lambda xs: functional.interpolate(xs, 20), [signal])
    settings = {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}
    inputs = [signal, random(6, 2, 3), random(6)]
    record("conv1d", lambda *inputs: functional.conv1d(*inputs, **settings), inputs)


def muon_steps() -> dict[str, Tensor]:
    """A tall and a wide matrix after five steps, for two sets of options."""
    tensors = {}
    options = {"default": {}, "other": {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}}
    for name, shape in [("tall", (12, 5)), ("wide", (5, 12))]:
        tensors[name] = torch.randn(shape)
        tensors[f"{name}/gradients"] = torch.randn(5, *shape)
        for label, settings in options.items():
            weight = tensors[name].clone().requires_grad_()
            optimizer = torch.optim.Muon([weight], lr=0.05, **settings)
            for gradient in tensors[f"{name}/gradients"]:
                weight.grad = gradient.clone()
                optimizer.step()
            tensors[f"{name}/{label}"] = weight.detach()
    return tensors


def loss_curve() -> dict[str, Tensor]:
    model = Gpt(vocabulary=61, width=24, heads=3, context=19, layers=2)
    tensors = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    # Each window counts up in steps of its own, which can be learnt.
    batches = (torch.randint(61, (100, 4, 1)) + torch.randint(1, 4, (100, 4, 1)) * torch.arange(20)) % 61
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    curve = []
    for windows in batches:
        loss = model(windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.detach())
    return {**tensors, "batches": batches.to(torch.uint8), "losses": torch.stack(curve)}


def main() -> None:
    torch.manual_seed(0)
    about = {"torch": str(torch.__version__)}
    for write in [layers, activations, attention, losses, images]:
        write()
    save_file(loss_curve(), LOSS_CURVE, about)
    for write in [attention_patterns, loss_options, signals]:
        write()
    save_file(fixtures, OPERATIONS, about)
    save_file(muon_steps(), MUON, about)


if __name__ == "__main__":
    main()
