"""Verify a store's newest checkpoint and sum up its tensors and metrics (see docs/format.md)."""

import json
import math
import struct
import sys
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest as xxh3


def unseal(path: Path, expected: str | None = None) -> dict[str, Any]:
    raw = path.read_bytes()
    content, digest = raw[53:-2], xxh3(raw[53:-2])
    framed = b'{"xxh3":"%b","content":%b}\n' % (digest.encode(), content)
    if raw != framed or expected not in (None, digest):
        sys.exit(f"{path} is damaged")
    value: dict[str, Any] = json.loads(content)
    if value["format"] not in (1, 2, 3):
        sys.exit(f"{path} has the unknown format version {value['format']}")
    return value


def read_slice(store: Path, part: dict[str, Any], chunk_size: int) -> bytes:
    with (store / part["file"]).open("rb") as file:
        file.seek(part["offset"])
        data: bytes = file.read(part["size"])
    if [xxh3(data[i : i + chunk_size]) for i in range(0, len(data), chunk_size)] != part["chunks"]:
        sys.exit(f"{store / part['file']} is damaged")
    return data


def rewind(history: dict[str, dict[int, float]], last: int | None) -> None:
    if last is not None:
        for name, series in history.items():
            history[name] = {step: value for step, value in series.items() if step <= last}


def read_history(store: Path, segments: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    history: dict[str, dict[int, float]] = {}
    for segment in segments:
        if segment.get("lost"):
            rewind(history, segment.get("rewound_to"))
            continue
        path = store / "history" / f"{segment['id']}.safetensors"
        raw = path.read_bytes()
        if xxh3(raw) != segment["xxh3"]:
            sys.exit(f"{path} is damaged")
        start = 8 + int.from_bytes(raw[:8], "little")
        header = json.loads(raw[8:start])
        rewind(history, json.loads(header.pop("__metadata__")["history"])["rewound_to"])

        body = raw[start:]
        data = {key: body[slice(*tensor["data_offsets"])] for key, tensor in header.items()}
        for name in (key.removeprefix("values/") for key in data if key.startswith("values/")):
            steps: list[int] = []
            for first, stride, count in struct.iter_unpack("<3Q", data[f"steps/{name}"]):
                steps.extend(range(first, first + stride * count, stride))
            values = (value for (value,) in struct.iter_unpack("<d", data[f"values/{name}"]))
            history.setdefault(name, {}).update(zip(steps, values, strict=True))
    return {name: series for name, series in history.items() if series}


def main(store: Path) -> None:
    records = sorted(store.glob("log/" + "[0-9]" * 20 + ".json"))
    if (store / "copy.json").exists():
        complete_to = unseal(store / "copy.json")["complete_to"]
        records = [path for path in records if int(path.stem) <= complete_to]
    if not records or (head := unseal(records[-1])["head"]) is None:
        sys.exit(f"{store} holds no checkpoint")
    manifest = unseal(store / "checkpoints" / head["id"] / "manifest.json", head["manifest"])
    for component, body in manifest["components"].items():
        for name, tensor in body.get("tensors", {}).items():
            parts = [read_slice(store, part, manifest["chunk_size"]) for part in tensor["slices"]]
            # Each slice holds one run of bytes for each of the n indices before `dim`.
            n = math.prod(tensor["shape"][: tensor.get("dim", 0)])
            runs = (p[i * len(p) // n : (i + 1) * len(p) // n] for i in range(n) for p in parts)
            print(f"{component}:{name}", tensor["dtype"], tensor["shape"], xxh3(b"".join(runs)))
    history = read_history(store, manifest.get("history", []))
    for name, bits in head.get("late", {}).items():
        (value,) = struct.unpack("<d", bits.to_bytes(8, "little"))
        history.setdefault(name, {})[manifest["step"]] = value
    for name, series in sorted(history.items()):
        last = max(series)
        print(f"{name!r} has {len(series)} values, and is {series[last]} at step {last}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python read_checkpoint.py STORE_DIR")
    try:
        main(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(str(error))
