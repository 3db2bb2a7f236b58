//! Turns a prompt and its completion into tokens, as the model's chat template has them.

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::{Environment, ErrorKind, context, syntax::SyntaxConfig};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::common::{self, console::note};

/// For a model that has no template of its own.
const PLAIN_TEMPLATE: &str =
    "{{ bos_token }}{{ messages[0].content }}\n{{ messages[1].content if messages[1] else '' }}";
/// Llama 3's template asks for today's date. A real one would change the samples overnight.
const FIXED_DATE: &str = "26 Jul 2024";

pub struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    environment: Environment<'static>,
    begin: String,
    end: String,
}

impl<'a> Chat<'a> {
    pub fn new(folder: &Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        let read = |name: &str| common::read_text(&folder.join(name));
        let config: Value = serde_json::from_str(&read("tokenizer_config.json")?)
            .context("tokenizer_config.json is not valid")?;
        let template = if folder.join("chat_template.jinja").exists() {
            read("chat_template.jinja")?
        } else if let Some(template) = default_template(&config["chat_template"]) {
            template.to_owned()
        } else {
            note(
                "The model has no chat template, so a line break separates prompt and completion.",
            );
            PLAIN_TEMPLATE.to_owned()
        };

        // As transformers sets up Jinja.
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("strftime_now", |_: String| FIXED_DATE);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment
            .add_template_owned("chat", template)
            .context("the chat template is not valid")?;

        let token =
            |key: &str| config[key].as_str().or(config[key]["content"].as_str()).map(String::from);
        let end = token("eos_token").context("tokenizer_config.json names no `eos_token`")?;
        Ok(Self { tokenizer, environment, begin: token("bos_token").unwrap_or_default(), end })
    }

    /// The tokens up to where the model takes over, and those from there to its end-of-turn token.
    pub fn encode(&self, prompt: &str, completion: &str) -> Result<(Vec<u32>, Vec<u32>)> {
        let opening = self.render(&[("user", prompt)], true)?;
        let whole = self.render(&[("user", prompt), ("assistant", completion)], false)?;
        let rest = whole
            .strip_prefix(&opening)
            .context("the chat template writes a finished turn otherwise than it opens one")?;

        // The line break after the end-of-turn token is not the model's to write.
        let mut answer = common::encode(self.tokenizer, rest.trim_end(), false)?;
        let last = answer.last().and_then(|&token| self.tokenizer.id_to_token(token));
        if !last.is_some_and(|last| self.tokenizer.get_added_vocabulary().is_special_token(&last)) {
            let end = self.tokenizer.token_to_id(&self.end);
            answer.push(
                end.with_context(|| {
                    format!("the tokenizer lacks its `eos_token`, {:?}", self.end)
                })?,
            );
        }
        Ok((common::encode(self.tokenizer, &opening, false)?, answer))
    }

    fn render(&self, turns: &[(&str, &str)], add_generation_prompt: bool) -> Result<String> {
        let messages =
            Vec::from_iter(turns.iter().map(|&(role, content)| context! { role, content }));
        let variables = context! {
            messages,
            add_generation_prompt,
            bos_token => self.begin.as_str(),
            eos_token => self.end.as_str(),
        };
        self.environment.get_template("chat")?.render(variables).context("the chat template fails")
    }
}

/// A configuration has one template, or a list of named ones.
fn default_template(templates: &Value) -> Option<&str> {
    let Some(named) = templates.as_array() else { return templates.as_str() };
    named.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
}
