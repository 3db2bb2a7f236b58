//! From a launch to the text of a script.

mod arguments;
mod dtype;
mod kernel;
mod repr;
mod scalar;
mod template;
mod tensors;
mod values;
mod view;

use std::{fs, path::Path};

use indexmap::IndexMap;
use kernel::Kernel;
use serde_json::Value;
use template::Parts;

use crate::{
    Error, Result,
    event::{Launch, Payload},
    python::{quote, tuple},
};

/// A Python program that makes one launch again, from [`Trace::script`](crate::Trace::script).
///
/// # Examples
///
/// ```
/// use rekindle_repro::Trace;
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/trace.ndjson");
/// let script = Trace::open(path)?.script(0)?;
/// assert!(script.text.contains("TRACED_KERNEL = scale_kernel"));
///
/// // This launch was traced without its tensors' values.
/// assert!(script.warnings.iter().any(|warning| warning.contains("lacks the values")));
///
/// let folder = tempfile::tempdir()?;
/// let file = folder.path().join("bug/repro.py");
/// script.write(&file)?;
/// assert_eq!(std::fs::read_to_string(&file)?, script.text);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if the folder cannot be made, or the file cannot be written.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder).map_err(Error::io("write", path))?;
        }
        fs::write(path, &self.text).map_err(Error::io("write", path))
    }

    pub(crate) fn new(
        index: u64,
        launch: &Launch,
        compilation: &Payload,
        trace_folder: &Path,
        mut warnings: Vec<String>,
    ) -> Result<Self, String> {
        // Each step adds what the trace does not hold.
        let mut missing = Vec::new();
        let traced = arguments::parse(launch)?;
        let functions = arguments::functions(&traced);
        let source = compilation.python_source.as_ref();
        let kernel = source.and_then(|source| Kernel::new(source, functions, &mut missing));
        let Some(kernel) = kernel else {
            return Err(format!(
                "the trace has no Python source of {}; give the whole folder, or trace from the \
                 program's start",
                quote(&launch.name)
            ));
        };
        let tensors = tensors::statements(&traced, trace_folder, &mut missing)?;
        let arguments =
            arguments::expressions(&traced, &kernel, &compilation.metadata, &mut missing);
        let grid = grid(&launch.grid, &mut missing);

        // Where both record an option, the launch's value wins.
        let mut options = IndexMap::new();
        options.extend(compilation.metadata.options());
        options.extend(launch.compilation_metadata.options());

        let parts = Parts { kernel, tensors, arguments, grid, options, missing };
        let text = parts.render(index);
        warnings.extend(parts.missing);
        Ok(Self { kernel: parts.kernel.name, text, warnings })
    }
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
