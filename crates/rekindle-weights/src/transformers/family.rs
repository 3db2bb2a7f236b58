//! The families of models whose classes are known well enough to exchange their heads.

use super::{Task, is_head};

#[derive(Debug)]
pub struct Family {
    model_type: &'static str,
    /// What the names of its classes start with.
    class_stem: &'static str,
    /// What a class with a head puts before the names of the body.
    prefix: &'static str,
    /// The layers between the body and a text's label, in order.
    text_classifier: &'static [&'static str],
    /// The layer that labels a token.
    token_classifier: &'static [&'static str],
    pub is_decoder: bool,
}

const BERT_HEAD: &[&str] = &["pooler.dense", "classifier"];
const ROBERTA_HEAD: &[&str] = &["classifier.dense", "classifier.out_proj"];

const FAMILIES: [Family; 13] = [
    Family::encoder("bert", "Bert", "bert", BERT_HEAD),
    Family::encoder("distilbert", "DistilBert", "distilbert", &["pre_classifier", "classifier"]),
    Family::encoder("mpnet", "MPNet", "mpnet", ROBERTA_HEAD),
    Family::encoder("roberta", "Roberta", "roberta", ROBERTA_HEAD),
    Family::encoder("xlm-roberta", "XLMRoberta", "roberta", ROBERTA_HEAD),
    Family::decoder("gemma", "Gemma"),
    Family::decoder("gemma2", "Gemma2"),
    Family::decoder("llama", "Llama"),
    Family::decoder("mistral", "Mistral"),
    Family::decoder("qwen2", "Qwen2"),
    Family::decoder("qwen3", "Qwen3"),
    Family::decoder("smollm3", "SmolLM3"),
    Family {
        prefix: "transformer",
        token_classifier: &["classifier"],
        ..Family::decoder("gpt2", "GPT2")
    },
];

impl Family {
    const fn encoder(
        model_type: &'static str,
        class_stem: &'static str,
        prefix: &'static str,
        text_classifier: &'static [&'static str],
    ) -> Self {
        let token_classifier = &["classifier"];
        Self {
            model_type,
            class_stem,
            prefix,
            text_classifier,
            token_classifier,
            is_decoder: false,
        }
    }

    const fn decoder(model_type: &'static str, class_stem: &'static str) -> Self {
        Self {
            model_type,
            class_stem,
            prefix: "model",
            text_classifier: &["score"],
            token_classifier: &["score"],
            is_decoder: true,
        }
    }

    pub fn of(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }

    /// GPT-2 keeps the weights of its body as `(inputs, outputs)`.
    pub fn has_transposed_weights(&self) -> bool {
        self.model_type == "gpt2"
    }

    /// The class for a task, unless its head is one that only pretraining makes.
    pub fn class(&self, task: Task) -> Option<String> {
        let suffix = match task {
            Task::CausalLm if self.model_type == "gpt2" => "LMHeadModel",
            Task::CausalLm if !self.is_decoder => return None,
            Task::QuestionAnswering if self.is_decoder => return None,
            Task::MaskedLm => return None,
            _ => task.class_suffix()?,
        };
        Some(format!("{}{suffix}", self.class_stem))
    }

    /// The layers that a task's class runs after the body. The last one gives the logits.
    pub fn head_layers(&self, task: Task) -> &'static [&'static str] {
        match task {
            Task::CausalLm => &["lm_head"],
            Task::SequenceClassification => self.text_classifier,
            Task::TokenClassification => self.token_classifier,
            Task::QuestionAnswering => &["qa_outputs"],
            _ => &[],
        }
    }

    /// A tensor's name without the body's prefix, and in today's spelling. Every class of the family
    /// gives one tensor the same key.
    pub fn key(&self, name: &str) -> String {
        let in_body = name.strip_prefix(self.prefix).and_then(|rest| rest.strip_prefix('.'));
        let name = in_body.unwrap_or(name);
        name.replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias")
    }

    /// The name that a class with a head has for a key.
    pub fn name_beside_head(&self, key: &str) -> String {
        if is_head(key) { key.to_owned() } else { format!("{}.{key}", self.prefix) }
    }
}
