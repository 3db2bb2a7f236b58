//! The kernel's source, made to stand alone.

use std::collections::BTreeSet;

use crate::{
    event::Source,
    python::{Statement, dedent, quote, statements},
};

const PYTHON: &str = "False None True abs and as assert bool break continue def elif else float for getattr \
    hasattr if in int is isinstance lambda len list max min not or pass print range return str tuple type while with";

/// What kernels usually take from their file, which a trace leaves out.
const USUAL_IMPORTS: [(&str, &str); 10] = [
    ("gl", "from triton.experimental.gluon import language as gl"),
    ("gluon", "from triton.experimental import gluon"),
    ("libdevice", "from triton.language.extra import libdevice"),
    ("math", "import math"),
    ("tl", "import triton.language as tl"),
    ("tl_math", "from torch._inductor.runtime.triton_helpers import math as tl_math"),
    ("torch", "import torch"),
    ("triton", "import triton"),
    ("triton_helpers", "from torch._inductor.runtime import triton_helpers"),
    ("ttgl", "from triton.experimental.gluon import language as ttgl"),
];

pub struct Kernel {
    /// An identifier, from the source.
    pub name: String,
    /// Each with whether it has a default.
    pub parameters: Vec<(String, bool)>,
    pub imports: BTreeSet<String>,
    /// With the jitted functions and constants that it uses.
    pub source: String,
}

impl Kernel {
    pub fn new(source: &Source, missing: &mut Vec<String>) -> Option<Self> {
        let code = source.code.replace("\r\n", "\n");
        let from_start = code
            .split_inclusive('\n')
            .skip(source.function_start_line.unwrap_or(1).saturating_sub(1));
        let own = dedent(&Vec::from_iter(from_start));
        let mut candidates = statements(&own).into_iter().filter(Statement::is_function);
        let first = candidates.next()?;
        let kernel = if first.is_for_triton() {
            first
        } else {
            candidates.find(Statement::is_for_triton).unwrap_or(first)
        };

        let (file, mut used, mut imports) = (statements(&code), BTreeSet::new(), BTreeSet::new());
        let mut seen = BTreeSet::from_iter(PYTHON.split(' ').chain(kernel.name()));
        let mut wanted = kernel.free_names();
        while let Some(name) = wanted.pop_first() {
            if !seen.insert(name) {
                continue;
            }
            let usual =
                USUAL_IMPORTS.iter().find(|(usual, _)| *usual == name).map(|(_, import)| *import);
            let defined = file.iter().rposition(|statement| statement.name() == Some(name));
            let copied =
                defined.filter(|&at| file[at].is_for_triton() || file[at].is_plain_assignment());
            let is_conditional = file.iter().any(|statement| statement.may_define(name));
            let mut warn = |problem: &str| missing.push(problem.replace("{}", &quote(name)));
            if let Some(place) = copied {
                used.insert(place);
                wanted.extend(file[place].free_names());
                if is_conditional {
                    warn(
                        "the kernel's file may define {} again under a condition; check which one ran",
                    );
                }
            } else if let Some(import) = library_import(&file, name).or(usual) {
                imports.insert(import.to_owned());
            } else if is_conditional {
                warn("the kernel's file defines {} under a condition; paste in the one that ran");
            } else if defined.is_some()
                || file.iter().any(|statement| statement.lines[0].imports(name))
            {
                warn("the kernel uses {}, which its project computes or imports; paste it in");
            } else {
                warn(
                    "the trace lacks {}, which the kernel uses; paste it in, or trace with TRITON_FULL_PYTHON_SOURCE=1",
                );
            }
        }
        let parts = used.into_iter().map(|place| &file[place]).chain([&kernel]).map(without_tuning);
        Some(Self {
            name: kernel.name()?.into(),
            parameters: kernel
                .parameters()
                .into_iter()
                .map(|(name, has_default)| (name.into(), has_default))
                .collect(),
            imports,
            source: Vec::from_iter(parts).join("\n\n\n"),
        })
    }
}

/// Any other module might exist only on the machine that was traced.
fn library_import<'a>(file: &[Statement<'a>], name: &str) -> Option<&'a str> {
    let is_of_library = |statement: &&Statement| {
        let words = Vec::from_iter(statement.lines[0].words());
        let is_one_module = words[0] == "from" || !words.contains(&",");
        statement.is_import()
            && is_one_module
            && matches!(words.get(1), Some(&"triton" | &"torch"))
            && statement.lines[0].imports(name)
    };
    file.iter().find(is_of_library).map(|statement| statement.lines[0].text)
}

/// An autotuner or a heuristic would choose again what the launch has recorded.
fn without_tuning(statement: &Statement) -> String {
    match statement.decorators.iter().find(|decorator| decorator.is_jit()) {
        Some(jit) => format!("{}\n{}", jit.text, statement.text),
        None if statement.is_function() => format!("@triton.jit\n{}", statement.text),
        None => statement.text.into(),
    }
}
