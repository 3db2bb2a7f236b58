"""Has `pipeline("text-classification")` label a file's texts with an exported model.

It prints how far the scores of the first text are from the recorded ones, and the share of the texts
that get their own label.
"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file
from transformers import pipeline


def main(folder: str, data: str, recorded: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    classify = pipeline("text-classification", model=folder)

    labels = sorted({row["label"] for row in rows})
    expected = dict(zip(labels, load_file(recorded)["logits"][0].softmax(0).tolist(), strict=True))
    scores = classify(rows[0]["text"], top_k=None)
    distance = max(abs(score["score"] - expected[score["label"]]) for score in scores)
    right = sum(classify(row["text"])[0]["label"] == row["label"] for row in rows)
    print(distance, right / len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
