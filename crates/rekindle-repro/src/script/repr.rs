//! Rebuilds a value from its Python `repr`: tuples, named tuples and jitted functions.
//!
//! No part of the text is copied unless it is a number or an identifier.

use super::dtype::dtype;
use crate::python::{is_name, quote, tuple};

const MAX_DEPTH: usize = 16;
const TRITON_LANGUAGE: &str = "triton.language";

/// A Python expression, and the jitted functions that it names.
pub struct Rebuilt {
    pub expression: String,
    pub functions: Vec<String>,
}

/// `None` if any part of it is something else, such as a tensor, or has been cut off.
pub fn rebuild(repr: &str) -> Option<Rebuilt> {
    let mut parser = Parser { rest: repr, functions: Vec::new() };
    let expression = parser.value(0)?;
    parser.rest.is_empty().then_some(Rebuilt { expression, functions: parser.functions })
}

struct Parser<'a> {
    rest: &'a str,
    functions: Vec<String>,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Option<String> {
        if depth > MAX_DEPTH {
            return None;
        }
        for (open, close) in [("(", ")"), ("[", "]")] {
            if self.skip(open) {
                return Some(tuple(self.list(close, |parser| parser.value(depth + 1))?));
            }
        }
        if self.skip("'") {
            let text = self.until('\'')?;
            return (!text.contains('\\')).then(|| quote(text));
        }

        let word = self.word();
        if word == "constexpr" && self.skip("[") {
            let inner = self.value(depth + 1)?;
            self.skip("]").then(|| format!("tl.constexpr({inner})"))
        } else if word.ends_with("JITFunction") && self.skip("(") {
            self.function()
        } else if self.skip("(") {
            self.named_tuple(word, depth)
        } else {
            atom(word)
        }
    }

    /// What follows `JITFunction(`, which is `MODULE:NAME)`.
    fn function(&mut self) -> Option<String> {
        let (module, name) = self.until(')')?.split_once(':')?;
        // One within a class or a function is not the file's own of that name.
        if !is_name(name) {
            return None;
        }
        if let Some(submodule) = module.strip_prefix(TRITON_LANGUAGE) {
            let is_exported = !name.starts_with('_') && !submodule.starts_with(".extra");
            return is_exported.then(|| format!("tl.{name}"));
        }
        self.functions.push(name.to_owned());
        Some(name.to_owned())
    }

    fn named_tuple(&mut self, class: &str, depth: usize) -> Option<String> {
        // Gluon's layouts are dataclasses, which print as named tuples do.
        if class.ends_with("Layout") {
            return None;
        }
        let mut fields = Vec::new();
        let values = self.list(")", |parser| {
            fields.push(parser.word());
            if parser.skip("=") { parser.value(depth + 1) } else { None }
        })?;
        // `namedtuple` takes no field that starts with an underscore.
        let is_field = |field: &&str| is_name(field) && !field.starts_with('_');
        if !is_name(class) || fields.is_empty() || !fields.iter().all(is_field) {
            return None;
        }
        let fields = tuple(fields.into_iter().map(quote));
        Some(format!("collections.namedtuple({}, {fields})({})", quote(class), values.join(", ")))
    }

    /// Items between commas, up to `close`.
    fn list(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Option<String>,
    ) -> Option<Vec<String>> {
        let mut items = Vec::new();
        while !self.skip(close) {
            items.push(item(self)?);
            if !self.skip(",") && !self.rest.starts_with(close) {
                return None;
            }
            self.rest = self.rest.trim_start_matches(' ');
        }
        Some(items)
    }

    fn skip(&mut self, text: &str) -> bool {
        let rest = self.rest.strip_prefix(text);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    /// The text before `end`, which is skipped too.
    fn until(&mut self, end: char) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn word(&mut self) -> &'a str {
        let is_end = |letter: char| !letter.is_ascii_alphanumeric() && !"_.+-".contains(letter);
        let (word, rest) = self.rest.split_at(self.rest.find(is_end).unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }
}

fn atom(word: &str) -> Option<String> {
    match word.parse::<f64>() {
        Ok(number) if number.is_finite() => Some(word.to_owned()),
        Ok(number) => Some(format!("float(\"{number}\")")),
        Err(_) if matches!(word, "True" | "False" | "None") => Some(word.to_owned()),
        Err(_) => match word.strip_prefix(TRITON_LANGUAGE) {
            Some(name) => {
                Some(format!("tl.{}", name.strip_prefix('.').filter(|name| is_name(name))?))
            }
            None => dtype(word),
        },
    }
}
