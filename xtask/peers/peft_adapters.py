"""Has transformers write tiny bases, and PEFT an adapter of each kind for them, with its logits.

It fills `bases` and `cases` in the folder that is given.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, BertTokenizer

TOKENS = torch.tensor([[5, 9, 17, 33, 12, 40]])
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
LLAMA = {"intermediate_size": 24, "attention_bias": True}
ENCODER = {"intermediate_size": 24}
# Each base's class, model type and further settings.
BASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "tied": ("LlamaForCausalLM", "llama", LLAMA | {"tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", "llama", LLAMA | {"tie_word_embeddings": False}),
    "own-head": ("LlamaForCausalLM", "llama", LLAMA | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", "gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("BertModel", "bert", ENCODER),
    "bert-masked": ("BertForMaskedLM", "bert", ENCODER),
    "distilbert": ("DistilBertForMaskedLM", "distilbert", {"hidden_dim": 24}),
    "roberta": ("RobertaForMaskedLM", "roberta", ENCODER),
    "mpnet": ("MPNetModel", "mpnet", ENCODER),
}
LLAMA_KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved-norms": {"modules_to_save": ["input_layernorm"]},
    "all-biases": {"bias": "all"},
    "own-biases": {"bias": "lora_only"},
    "embedding-lora": {"target_modules": ["q_proj", "embed_tokens"]},
    "head-lora": {"target_modules": ["q_proj", "lm_head"]},
    "both-lora": {"target_modules": ["embed_tokens", "lm_head"]},
    "patterns": {
        "rank_pattern": {"v_proj": 4},
        "alpha_pattern": {"q_proj": 1, r"layers\.1\..*v_proj": 20},
    },
    "overlapping-patterns": {
        "alpha_pattern": {"v_proj": 3, "model.layers.0.self_attn.v_proj": 20},
    },
    "first-block": {"layers_to_transform": [0], "exclude_modules": ["v_proj"]},
    "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 3}},
}
TIED_KINDS: dict[str, dict[str, Any]] = {
    "kept-saved": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "kept-lora": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
}
# Each is a base, the class that PEFT wraps, its task, the targets, and further settings.
OTHERS: dict[str, tuple[str, str, str | None, list[str], dict[str, Any]]] = {
    "gpt2": ("gpt2", "CausalLM", "CAUSAL_LM", ["c_attn", "c_proj", "wte"], {}),
    "no-task": ("tied", "CausalLM", None, ["q_proj"], {}),
    "llama-texts": ("tied", "SequenceClassification", "SEQ_CLS", ["q_proj"], {}),
    "bert-texts": ("bert", "SequenceClassification", "SEQ_CLS", ["query"], {}),
    "bert-biases": ("bert", "SequenceClassification", "SEQ_CLS", ["query"], {"bias": "all"}),
    "bert-tokens": ("bert-masked", "TokenClassification", "TOKEN_CLS", ["query"], {}),
    "bert-answers": ("bert", "QuestionAnswering", "QUESTION_ANS", ["query"], {}),
    "bert-features": ("bert", "", "FEATURE_EXTRACTION", ["query"], {}),
    "bert-masked": ("bert-masked", "MaskedLM", None, ["query"], {}),
    "bert-masked-biases": ("bert-masked", "MaskedLM", None, ["query"], {"bias": "all"}),
    "distilbert-texts": ("distilbert", "SequenceClassification", "SEQ_CLS", ["q_lin"], {}),
    "roberta-texts": ("roberta", "SequenceClassification", "SEQ_CLS", ["query"], {}),
    "mpnet-texts": ("mpnet", "SequenceClassification", "SEQ_CLS", ["q"], {}),
}


def write_base(folder: Path, class_name: str, model_type: str, settings: dict[str, Any]) -> None:
    config = AutoConfig.for_model(model_type, **SIZES, **settings)
    model = getattr(transformers, class_name)(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    if folder.name == "own-head":
        weights = load_file(folder / "model.safetensors")
        weights["lm_head.weight"] = 0.2 * torch.randn_like(weights["model.embed_tokens.weight"])
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if folder.name == "bert":
        write_sentence_files(folder)


def write_sentence_files(folder: Path) -> None:
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    words += [f"##{letter}" for letter in letters]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')


def write_case(folder: Path, base: Path, auto_class: str, settings: dict[str, Any]) -> None:
    def load_base() -> torch.nn.Module:
        name = f"AutoModelFor{auto_class}" if auto_class else "AutoModel"
        return getattr(transformers, name).from_pretrained(base)

    model = get_peft_model(load_base(), LoraConfig(r=2, lora_alpha=5, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder / "peft")
    # What counts is the model that PEFT makes of its own files.
    reloaded = PeftModel.from_pretrained(load_base(), folder / "peft").eval()
    logits = reloaded(input_ids=TOKENS)[0].detach().contiguous()
    save_file({"tokens": TOKENS, "logits": logits}, folder / "logits.safetensors")


def main(root: Path) -> None:
    torch.manual_seed(0)
    for name, (class_name, model_type, settings) in BASES.items():
        write_base(root / "bases" / name, class_name, model_type, settings)
    for base in ["tied", "untied", "own-head"]:
        for kind, settings in (LLAMA_KINDS | (TIED_KINDS if base == "tied" else {})).items():
            usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
            case = root / "cases" / f"peft-{base}-{kind}"
            write_case(case, root / "bases" / base, "CausalLM", usual | settings)
    for kind, (base, auto_class, task, targets, settings) in OTHERS.items():
        settings = {"task_type": task, "target_modules": targets} | settings
        write_case(root / "cases" / f"peft-{kind}", root / "bases" / base, auto_class, settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
