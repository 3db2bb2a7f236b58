//! From a launch to the text of a script.

mod kernel;
mod scalar;
mod tensors;

use std::{collections::BTreeSet, fs, path::Path};

use indexmap::IndexMap;
use kernel::Kernel;
use serde_json::Value;
use tensors::Tensors;

use crate::{
    Error, Result,
    event::{Argument, Descriptor, Launch, Payload},
    python::{literal, quote, tuple},
};

const HELPERS: &str = include_str!("helpers.py");

/// A Python program that makes one launch again, from [`Trace::script`](crate::Trace::script).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Script {
    /// The name of the kernel.
    pub kernel: String,
    /// The program. It needs PyTorch and Triton, and any saved tensors that it names.
    pub text: String,
    /// What the trace does not hold, which the program lists too, and what could not be read.
    pub warnings: Vec<String>,
}

impl Script {
    /// Writes the program to a file, and makes its folder if need be.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| fs::write(path, &self.text)).map_err(Error::io("write", path))
    }

    pub(crate) fn new(
        index: u64,
        launch: &Launch,
        compilation: &Payload,
        trace_folder: &Path,
        mut warnings: Vec<String>,
    ) -> Result<Self, String> {
        let mut missing = Vec::new();
        let kernel =
            compilation.python_source.as_ref().and_then(|source| Kernel::new(source, &mut missing));
        let kernel = kernel.ok_or_else(|| {
            let name = quote(&launch.name);
            format!("the trace has no Python source of {name}; give the whole folder, or trace from the program's start")
        })?;
        let mut traced = Vec::new();
        for (name, argument) in launch.arguments() {
            traced.push((
                name,
                argument
                    .map_err(|error| format!("argument {} is malformed: {error}", quote(name)))?,
            ));
        }
        let tensors = Tensors::new(traced.iter().filter_map(|(name, argument)| match argument {
            Argument::Tensor(tensor) | Argument::Descriptor(Descriptor { base: tensor, .. }) => {
                Some((*name, tensor))
            }
            Argument::Other(_) => None,
        }))?;
        let draft = Draft {
            tensors: tensors.statements(trace_folder, &mut missing),
            arguments: arguments(&traced, &kernel, compilation, &mut missing),
            grid: grid(&launch.grid, &mut missing),
            options: compilation
                .metadata
                .options()
                .chain(launch.compilation_metadata.options())
                .collect(),
            kernel,
            missing,
        };
        let text = draft.text(index);
        warnings.extend(draft.missing);
        Ok(Self { kernel: draft.kernel.name, text, warnings })
    }
}

/// Each argument's name, and its Python expression.
fn arguments(
    traced: &[(&str, Argument)],
    kernel: &Kernel,
    compilation: &Payload,
    missing: &mut Vec<String>,
) -> IndexMap<String, String> {
    let mut found: IndexMap<&str, Option<String>> = IndexMap::new();
    for (name, argument) in traced {
        let tensor = format!("tensors[{}]", quote(name));
        let expression = match argument {
            Argument::Tensor(_) => Some(tensor),
            Argument::Descriptor(Descriptor { shape, strides, block_shape, padding, .. }) => {
                let padding = padding
                    .iter()
                    .filter(|how| *how != "zero")
                    .map(|how| format!(", padding={}", quote(how)));
                Some(format!(
                    "TensorDescriptor({tensor}, {shape:?}, {strides:?}, {block_shape:?}{})",
                    String::from_iter(padding)
                ))
            }
            Argument::Other(other) => scalar::expression(other),
        };
        found.insert(name, expression);
    }
    for (place, (name, has_default)) in kernel.parameters.iter().enumerate() {
        let constant = compilation
            .metadata
            .src_constants
            .as_ref()
            .and_then(|all| all.get(&format!("({place},)")));
        if !found.contains_key(&**name) && (constant.is_some() || !has_default) {
            found.insert(name, constant.map(literal));
        }
    }
    let lacking = Vec::from_iter(
        found.iter().filter(|(_, found)| found.is_none()).map(|(name, _)| quote(name)),
    );
    if !lacking.is_empty() {
        missing.push(format!(
            "the trace holds too little of {}, so they are None; fill them in",
            lacking.join(", ")
        ));
    }
    found.into_iter().map(|(name, found)| (name.into(), found.unwrap_or("None".into()))).collect()
}

fn grid(grid: &Value, missing: &mut Vec<String>) -> String {
    match serde_json::from_value::<Vec<u64>>(grid.clone()) {
        Ok(sizes) if !sizes.is_empty() => tuple(sizes),
        _ => {
            missing.push("the trace lacks the grid, so one program is launched".into());
            tuple([1])
        }
    }
}

struct Draft {
    kernel: Kernel,
    tensors: Vec<String>,
    arguments: IndexMap<String, String>,
    grid: String,
    options: IndexMap<&'static str, Value>,
    missing: Vec<String>,
}

impl Draft {
    fn text(&self, index: u64) -> String {
        let Self { kernel: Kernel { name, source, .. }, grid, .. } = self;
        let (helper_imports, helpers) = HELPERS.split_once("\n\n\n").unwrap_or_default();
        let imports = self.imports(helper_imports);
        let missing = String::from_iter(
            self.missing.iter().map(|line| format!("    {},\n", quote(&line.replace('"', "'")))),
        );
        let options = Vec::from_iter(
            self.options.iter().map(|(name, value)| format!("\"{name}\": {}", literal(value))),
        )
        .join(", ");
        let tensors = String::from_iter(self.tensors.iter().map(|line| format!("    {line}\n")));
        let arguments = self
            .arguments
            .iter()
            .map(|(name, value)| format!("        {}: {value},\n", quote(name)));
        let arguments = String::from_iter(arguments);
        let allocator = match source.contains("make_tensor_descriptor") {
            true => "    triton.set_allocator(lambda size, *_: traced_storage(size, \"cuda\"))\n",
            false => "",
        };
        format!(
            r#""""Launch {index} of a Triton trace, alone. With no GPU, set TRITON_INTERPRET=1."""

{imports}

# Where this may differ from the launch that was traced.
NOT_IN_THE_TRACE = [
{missing}]


{source}


TRACED_KERNEL = {name}
TRACED_GRID = {grid}
TRACED_OPTIONS = {{{options}}}


def traced_arguments() -> dict[str, Any]:
    torch.manual_seed(0)
    tensors = {{}}
{tensors}    return {{
{arguments}    }}


def traced_launch(arguments: dict[str, Any]) -> None:
{allocator}    TRACED_KERNEL[TRACED_GRID](**(TRACED_OPTIONS | arguments))


{helpers}

if __name__ == "__main__":
    for note in NOT_IN_THE_TRACE:
        print("note:", note, file=sys.stderr)
    launch_arguments = traced_arguments()
    traced_launch(launch_arguments)
    print_tensors(launch_arguments)
"#
        )
    }

    fn imports(&self, of_helpers: &str) -> String {
        let is_used = |start: &str| self.arguments.values().any(|value| value.contains(start));
        let own = [
            Some("import triton"),
            Some("import triton.language as tl"),
            is_used("ast.").then_some("import ast"),
            is_used("TensorDescriptor(")
                .then_some("from triton.tools.tensor_descriptor import TensorDescriptor"),
        ];
        let all =
            of_helpers.lines().filter(|line| !line.is_empty()).chain(own.into_iter().flatten());
        let all = all.chain(self.kernel.imports.iter().map(String::as_str));
        let is_library = |line: &str| line.contains("torch") || line.contains("triton");
        let sorted =
            BTreeSet::from_iter(all.map(|line| (is_library(line), line.starts_with("from"), line)));
        let section = |wanted| {
            Vec::from_iter(sorted.iter().filter(|line| line.0 == wanted).map(|line| line.2))
                .join("\n")
        };
        [false, true].map(section).join("\n\n")
    }
}
