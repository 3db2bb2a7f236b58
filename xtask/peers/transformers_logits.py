"""Prints how far transformers' logits for an exported folder lie from the recorded ones."""

import sys

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def main(folder: str, recorded: str) -> None:
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(loading.values()):
        sys.exit(f"transformers did not take the weights as they are: {loading}")
    ours = load_file(recorded)
    with torch.no_grad():
        logits = model.eval()(ours["tokens"].long()).logits
    print((logits - ours["logits"]).abs().max().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
