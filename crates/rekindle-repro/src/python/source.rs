use std::{collections::BTreeSet, ops::Range, sync::LazyLock};

use regex_lite::Regex;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let strings =
        ["\"", "'"].map(|q| format!(r"{q}{{3}}(?:\\.|[^\\])*?{q}{{3}}|{q}(?:\\.|[^{q}\\\n])*{q}"));
    let pattern = format!(
        r"(?s)#[^\n]*|[a-zA-Z]{{0,2}}(?:{})|\\\n|\d[\w.]*|\w+|[=!<>]=|\S|\n",
        strings.join("|")
    );
    Regex::new(&pattern).expect("the pattern is valid")
});

/// A line as Python sees it, which brackets and strings may spread over several.
#[derive(Clone, Debug)]
pub struct Line<'a> {
    pub text: &'a str,
    pub indent: usize,
    /// Each after its depth in brackets, and without comments.
    pub tokens: Vec<(usize, &'a str)>,
    span: Range<usize>,
}

/// A statement at the outermost level.
#[derive(Clone, Debug)]
pub struct Statement<'a> {
    pub decorators: Vec<Line<'a>>,
    /// Without the decorators.
    pub text: &'a str,
    /// Not empty.
    pub lines: Vec<Line<'a>>,
}

pub fn statements(source: &str) -> Vec<Statement<'_>> {
    let (mut statements, mut decorators) = (Vec::<Statement>::new(), Vec::new());
    for line in lines(source) {
        match statements.last_mut() {
            Some(open) if line.indent > 0 => {
                open.text = &source[open.lines[0].span.start..line.span.end];
                open.lines.push(line);
            }
            _ if line.starts_with(&["@"]) => decorators.push(line),
            _ => statements.push(Statement {
                decorators: std::mem::take(&mut decorators),
                text: line.text,
                lines: vec![line],
            }),
        }
    }
    statements
}

/// Takes the first line's indentation off all that have it.
pub fn dedent(lines: &[&str]) -> String {
    let first =
        lines.iter().find(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
    let indent = first.map_or("", |line| &line[..line.len() - line.trim_start().len()]);
    lines.iter().map(|line| line.strip_prefix(indent).unwrap_or(line)).collect()
}

fn lines(source: &str) -> Vec<Line<'_>> {
    let (mut lines, mut tokens, mut depth, mut start) = (Vec::new(), Vec::new(), 0_usize, 0);
    let found = TOKEN.find_iter(source).map(|token| (token.start(), token.as_str()));
    for (at, token) in found.chain([(source.len(), "")]) {
        if token.is_empty() || (token == "\n" && depth == 0) {
            let (text, span) = (&source[start..at], start..at);
            if !tokens.is_empty() {
                let indent = text.len() - text.trim_start().len();
                lines.push(Line { text, indent, tokens: std::mem::take(&mut tokens), span });
            }
            start = at + 1;
        } else if !token.starts_with(['#', '\n', '\\']) {
            depth = depth.saturating_sub(usize::from(matches!(token, ")" | "]" | "}")));
            tokens.push((depth, token));
            depth += usize::from(matches!(token, "(" | "[" | "{"));
        }
    }
    lines
}

impl<'a> Line<'a> {
    pub fn words(&self) -> impl Iterator<Item = &'a str> {
        self.tokens.iter().map(|(_, word)| *word)
    }

    pub fn starts_with(&self, words: &[&str]) -> bool {
        self.words().take(words.len()).eq(words.iter().copied())
    }

    /// Whether it is a decorator such as `@triton.jit` or `@gluon.jit(..)`.
    pub fn is_jit(&self) -> bool {
        self.tokens.iter().any(|token| matches!(token, (0, "jit" | "constexpr_function")))
    }

    /// The names that are neither attributes nor keywords of a call.
    fn names(&self) -> impl Iterator<Item = &'a str> {
        let word = |index: usize| self.tokens.get(index).map(|(_, word)| *word);
        let names = self.tokens.iter().enumerate().filter(move |&(index, &(depth, name))| {
            let (before, after) = (word(index.wrapping_sub(1)), word(index + 1));
            let is_keyword = depth > 0 && matches!((before, after), (Some("(" | ","), Some("=")));
            is_name(name) && before != Some(".") && !is_keyword
        });
        names.map(|(_, (_, name))| *name)
    }

    /// The names that it may give a value. It errs towards too many.
    fn bound(&self) -> impl Iterator<Item = &'a str> {
        // In `if x: y = 1`, the assignment starts after the colon.
        let is_compound =
            matches!(self.tokens[0].1, "if" | "elif" | "else" | "for" | "while" | "with");
        let colon = self.tokens.iter().position(|token| *token == (0, ":"));
        let start = colon.filter(|_| is_compound).map_or(0, |colon| colon + 1);
        let is_annotated = self.tokens.get(start + 1) == Some(&(0, ":"));
        let equals = self.tokens.iter().rposition(|token| *token == (0, "=")).unwrap_or(0);
        let (assigned, mut is_target) =
            (start..if is_annotated { start + 1 } else { equals }, false);
        let targets = self.words().enumerate().filter(move |&(index, word)| {
            is_target = matches!(word, "for" | "as" | "lambda")
                || (is_target && !matches!(word, "in" | ":"));
            is_target || assigned.contains(&index)
        });
        targets.map(|(_, word)| word)
    }

    /// Whether it is an import that gives `name` its value.
    pub fn imports(&self, name: &str) -> bool {
        let words = Vec::from_iter(self.words().skip_while(|word| *word != "import").skip(1));
        words.split(|word| matches!(*word, "," | "(" | ")")).any(|words| match words {
            [.., "as", bound] | [bound, ..] => *bound == name,
            [] => false,
        })
    }
}

impl<'a> Statement<'a> {
    /// The function or variable that it defines.
    pub fn name(&self) -> Option<&'a str> {
        match Vec::from_iter(self.lines[0].words().take(2))[..] {
            ["def", name] | [name, "=" | ":"] => Some(name).filter(|name| is_name(name)),
            _ => None,
        }
    }

    pub fn is_function(&self) -> bool {
        self.lines[0].starts_with(&["def"]) && self.name().is_some()
    }

    pub fn is_import(&self) -> bool {
        let line = &self.lines[0];
        (line.starts_with(&["import"]) || line.starts_with(&["from"]))
            && !line.words().any(|word| word == ";")
    }

    /// Whether Triton compiles it into kernels: a jitted function, or a `constexpr`.
    pub fn is_for_triton(&self) -> bool {
        let is_constant =
            || self.name().is_some() && self.lines[0].words().any(|word| word == "constexpr");
        if self.is_function() { self.decorators.iter().any(Line::is_jit) } else { is_constant() }
    }

    /// Whether it names a literal or another name, as `EPS = 1e-5` and `exp = tl.exp` do. It calls nothing.
    pub fn is_plain_assignment(&self) -> bool {
        let words = Vec::from_iter(self.lines[0].words());
        let is_call =
            |pair: &[&str]| pair[1] == "(" && (is_name(pair[0]) || matches!(pair[0], ")" | "]"));
        let has_no_effects = !words.contains(&";") && !words.windows(2).any(is_call);
        !self.is_function() && self.name().is_some() && has_no_effects
    }

    /// Whether it is a block such as `if` or `try` that may give `name` a value.
    pub fn may_define(&self, name: &str) -> bool {
        let defines = |line: &Line| {
            line.starts_with(&["def", name])
                || line.imports(name)
                || line.bound().any(|bound| bound == name)
        };
        let is_block =
            matches!(self.lines[0].tokens[0].1, "if" | "elif" | "else" | "try" | "except" | "with");
        is_block && self.lines.iter().any(defines)
    }

    /// A function's parameters, each with whether it has a default.
    pub fn parameters(&self) -> Vec<(&'a str, bool)> {
        let inner = self.lines[0].tokens.iter().skip(3).take_while(|(depth, _)| *depth > 0);
        let inner = Vec::from_iter(inner.filter(|(depth, _)| *depth == 1).map(|(_, word)| *word));
        let named = inner
            .split(|word| *word == ",")
            .filter(|words| words.first().is_some_and(|word| is_name(word)));
        named.map(|words| (words[0], words.contains(&"="))).collect()
    }

    /// The names that it takes from outside, Python's own included.
    pub fn free_names(&self) -> BTreeSet<&'a str> {
        let jit = self.decorators.iter().filter(|line| line.is_jit());
        let mut names = BTreeSet::from_iter(jit.chain(&self.lines).flat_map(Line::names));
        let parameters = if self.is_function() { self.parameters() } else { Vec::new() };
        let own = self.lines.iter().skip(1).flat_map(Line::bound).chain(self.name());
        own.chain(parameters.into_iter().map(|(name, _)| name))
            .for_each(|name| _ = names.remove(name));
        names
    }

    /// Equal for two that differ only in comments and spacing.
    pub fn meaning(&self) -> Vec<(usize, Vec<&'a str>)> {
        self.decorators
            .iter()
            .chain(&self.lines)
            .map(|line| (line.indent, line.words().collect()))
            .collect()
    }
}

fn is_name(word: &str) -> bool {
    let is_word = word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_word && word.starts_with(|c: char| !c.is_ascii_digit())
}
