use std::str::FromStr;

use crate::{Error, Result};

/// What an exported model is for. It decides which class of transformers loads the export.
///
/// ```
/// use rekindle_weights::Task;
///
/// assert_eq!("sequence-classification".parse::<Task>()?, Task::SequenceClassification);
/// # Ok::<(), rekindle_weights::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Predicts the next token, as `AutoModelForCausalLM` does.
    CausalLm,
    /// Predicts masked tokens, as `AutoModelForMaskedLM` does.
    MaskedLm,
    /// Turns one text into another, as `AutoModelForSeq2SeqLM` does.
    Seq2SeqLm,
    /// Labels a text, as `AutoModelForSequenceClassification` does.
    SequenceClassification,
    /// Labels each token, as `AutoModelForTokenClassification` does.
    TokenClassification,
    /// Marks the answer in a text, as `AutoModelForQuestionAnswering` does.
    QuestionAnswering,
    /// Gives hidden states, as `AutoModel` does.
    FeatureExtraction,
    /// Your own code loads it. Names stay those of the base, and any further tensor is written too.
    Custom,
}

impl Task {
    /// Every task.
    pub const ALL: &[Self] = &[
        Self::CausalLm,
        Self::MaskedLm,
        Self::Seq2SeqLm,
        Self::SequenceClassification,
        Self::TokenClassification,
        Self::QuestionAnswering,
        Self::FeatureExtraction,
        Self::Custom,
    ];

    /// Its name on the command line, such as `causal-lm`.
    pub fn name(self) -> &'static str {
        match self {
            Self::CausalLm => "causal-lm",
            Self::MaskedLm => "masked-lm",
            Self::Seq2SeqLm => "seq2seq-lm",
            Self::SequenceClassification => "sequence-classification",
            Self::TokenClassification => "token-classification",
            Self::QuestionAnswering => "question-answering",
            Self::FeatureExtraction => "feature-extraction",
            Self::Custom => "custom",
        }
    }

    /// PEFT's `task_type`, if it has one for this task.
    pub(crate) fn peft_name(self) -> Option<&'static str> {
        match self {
            Self::CausalLm => Some("CAUSAL_LM"),
            Self::Seq2SeqLm => Some("SEQ_2_SEQ_LM"),
            Self::SequenceClassification => Some("SEQ_CLS"),
            Self::TokenClassification => Some("TOKEN_CLS"),
            Self::QuestionAnswering => Some("QUESTION_ANS"),
            Self::FeatureExtraction => Some("FEATURE_EXTRACTION"),
            Self::MaskedLm | Self::Custom => None,
        }
    }

    /// What follows the family's name in the name of its class.
    pub(crate) fn class_suffix(self) -> Option<&'static str> {
        match self {
            Self::CausalLm => Some("ForCausalLM"),
            Self::MaskedLm => Some("ForMaskedLM"),
            Self::SequenceClassification => Some("ForSequenceClassification"),
            Self::TokenClassification => Some("ForTokenClassification"),
            Self::QuestionAnswering => Some("ForQuestionAnswering"),
            Self::FeatureExtraction => Some("Model"),
            Self::Seq2SeqLm | Self::Custom => None,
        }
    }

    /// The task that the name of a class shows, such as `LlamaForCausalLM`.
    pub(crate) fn of_class(class: &str) -> Option<Self> {
        if class.ends_with("LMHeadModel") {
            return Some(Self::CausalLm);
        }
        let fits = |task: &Self| task.class_suffix().is_some_and(|suffix| class.ends_with(suffix));
        Self::ALL.iter().copied().find(fits)
    }

    /// Whether its head is one that fine-tuning adds.
    pub(crate) fn has_new_head(self) -> bool {
        matches!(
            self,
            Self::SequenceClassification | Self::TokenClassification | Self::QuestionAnswering
        )
    }
}

impl FromStr for Task {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|task| task.name() == name).ok_or_else(|| {
            let names = Vec::from_iter(Self::ALL.iter().map(|task| task.name()));
            Error::invalid(format_args!("{name:?} is not a task; give one of {names:?}"))
        })
    }
}
