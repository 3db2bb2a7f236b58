//! Asks nvidia-smi for named fields as CSV. Its banner changes between drivers, and is never read.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use subprocess::Exec;

use crate::{
    Options, Version,
    deadline::{Deadline, Silence, side_by_side},
    redact::redact,
};

const FIELDS: [&str; 5] = ["index", "name", "driver_version", "memory.total", "compute_cap"];
/// Where WSL has it, off `PATH`.
const WSL_DIRECTORY: &str = "/usr/lib/wsl/lib";
/// How many indices are asked for one by one, when a dead GPU spoils the answer for all.
const MOST_GPUS: usize = 16;

/// What nvidia-smi said.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NvidiaSmi {
    /// Whether the program is installed.
    pub available: bool,
    /// Its exit code, if it ended by itself.
    pub returncode: Option<i32>,
    /// Whether it missed the deadline.
    pub timed_out: bool,
    /// Its output, with only the columns that were asked for.
    pub output: String,
    /// The GPUs that answered.
    pub gpus: Vec<Gpu>,
    /// Every line that was not a GPU's row.
    pub errors: Vec<String>,
}

/// One row of nvidia-smi. A value that it did not give is `None`, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gpu {
    /// nvidia-smi's index, which `CUDA_VISIBLE_DEVICES` does not change.
    pub index: Option<u32>,
    /// The product's name.
    pub name: Option<String>,
    /// The driver's version, such as `580.65.06`.
    pub driver_version: Option<String>,
    /// Its memory.
    pub memory_total_mib: Option<u64>,
    /// Its compute capability.
    pub compute_capability: Option<Version>,
    /// By nvidia-smi's name for a field, what stood in place of its value.
    pub unknown: BTreeMap<String, String>,
}

/// Asks nvidia-smi about each GPU. It never fails, and answers within 5 s.
pub fn nvidia_smi_diagnostics() -> NvidiaSmi {
    redact(ask(Deadline::after(Options::new().timeout)))
}

pub(crate) fn ask(deadline: Deadline) -> NvidiaSmi {
    let Some(program) = locate(env::var_os("PATH"), WSL_DIRECTORY.as_ref()) else {
        return NvidiaSmi::default();
    };
    let mut fields = FIELDS.to_vec();
    let mut answer = query(&program, &fields, None, deadline);
    let mut rejected = BTreeMap::new();
    // An old driver refuses the whole query for one field that it does not know.
    while let Some((place, line)) = answer.rejected_among(&fields).filter(|_| fields.len() > 1) {
        rejected.insert(fields.remove(place).to_owned(), line.to_owned());
        answer = query(&program, &fields, None, deadline);
    }
    if answer.unreachable().next().is_some() {
        for one in
            side_by_side(0..MOST_GPUS, |index| query(&program, &fields, Some(index), deadline))
        {
            let is_new = |gpu: &Gpu| answer.gpus.iter().all(|known| known.index != gpu.index);
            let new: Vec<_> = one.gpus.into_iter().filter(is_new).collect();
            answer.gpus.extend(new);
        }
        answer.gpus.sort_by_key(|gpu| gpu.index);
    }
    answer.gpus.iter_mut().for_each(|gpu| gpu.unknown.extend(rejected.clone()));
    answer
}

fn locate(path: Option<OsString>, fallback: &Path) -> Option<PathBuf> {
    which::which_in("nvidia-smi", path, ".")
        .or_else(|_| which::which(fallback.join("nvidia-smi")))
        .ok()
}

fn query(program: &Path, fields: &[&str], index: Option<usize>, deadline: Deadline) -> NvidiaSmi {
    let exec =
        Exec::cmd(program).arg(format!("--query-gpu={}", fields.join(","))).arg("--format=csv");
    let answer = match deadline.run(exec.args(index.map(|index| format!("--id={index}")))) {
        Ok(output) => NvidiaSmi { returncode: output.code, ..parse(&output.all(), fields) },
        Err(silence) => {
            let (timed_out, output) =
                (matches!(silence, Silence::TimedOut(_)), format!("nvidia-smi {silence}"));
            NvidiaSmi { timed_out, errors: vec![output.clone()], output, ..NvidiaSmi::default() }
        }
    };
    NvidiaSmi { available: true, ..answer }
}

/// Reads rows by the header's names, or without a header in the order of `asked`.
fn parse(text: &str, asked: &[&str]) -> NvidiaSmi {
    let mut columns: Vec<String> = asked.iter().map(|field| field.to_string()).collect();
    let (mut answer, mut shown) = (NvidiaSmi::default(), Vec::new());
    let mut reader = csv::ReaderBuilder::new();
    // nvidia-smi never quotes, though its messages hold quotation marks.
    reader.has_headers(false).flexible(true).quoting(false).trim(csv::Trim::All);
    for record in reader.from_reader(text.as_bytes()).records().flatten() {
        let is_header = record.iter().any(|cell| cell == "name") && answer.gpus.is_empty();
        if is_header {
            columns = record
                .iter()
                .map(|cell| cell.split(" [").next().unwrap_or(cell).to_owned())
                .collect();
        }
        if record.len() != columns.len() {
            let line = Vec::from_iter(&record).join(", ");
            answer.errors.extend((!line.is_empty()).then(|| line.clone()));
            shown.push(line);
            continue;
        }
        let cell = |field: &str| record.get(columns.iter().position(|column| column == field)?);
        shown.push(FIELDS.iter().filter_map(|field| cell(field)).collect::<Vec<_>>().join(", "));
        answer.gpus.extend((!is_header).then(|| Gpu::from_cells(cell)));
    }
    NvidiaSmi { output: shown.join("\n"), ..answer }
}

impl Gpu {
    fn from_cells<'a>(cell: impl Fn(&str) -> Option<&'a str>) -> Self {
        fn read<T: std::str::FromStr>(
            field: &str,
            cell: Option<&str>,
            unknown: &mut BTreeMap<String, String>,
        ) -> Option<T> {
            let cell = cell?;
            let is_excuse =
                cell.is_empty() || cell.starts_with('[') || ["N/A", "ERR!"].contains(&cell);
            let value = cell.trim_end_matches(" MiB").parse().ok().filter(|_| !is_excuse);
            unknown.extend(value.is_none().then(|| (field.to_owned(), cell.to_owned())));
            value
        }
        let ([index, name, driver, memory, capability], mut unknown) = (FIELDS, BTreeMap::new());
        Self {
            index: read(index, cell(index), &mut unknown),
            name: read(name, cell(name), &mut unknown),
            driver_version: read(driver, cell(driver), &mut unknown),
            memory_total_mib: read(memory, cell(memory), &mut unknown),
            compute_capability: read(capability, cell(capability), &mut unknown),
            unknown,
        }
    }
}

impl NvidiaSmi {
    /// The lines and cells that tell of a GPU which the driver has lost.
    pub(crate) fn unreachable(&self) -> impl Iterator<Item = &String> {
        const SIGNS: [&str; 4] =
            ["determine the device handle", "GPU is lost", "requires reset", "Unknown Error]"];
        let cells = self.gpus.iter().flat_map(|gpu| gpu.unknown.values());
        self.errors.iter().chain(cells).filter(|line| SIGNS.iter().any(|sign| line.contains(sign)))
    }

    fn rejected_among(&self, fields: &[&str]) -> Option<(usize, &str)> {
        let line = self.errors.iter().find(|line| line.contains("not a valid field"))?;
        Some((fields.iter().position(|field| line.contains(&format!("\"{field}\"")))?, line))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::version::version;

    #[test]
    #[cfg(unix)]
    fn on_wsl_it_is_found_off_the_path() {
        use std::os::unix::fs::PermissionsExt;
        let (empty, wsl) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        assert_eq!(locate(Some(empty.path().into()), wsl.path()), None);
        let program = wsl.path().join("nvidia-smi");
        fs::write(&program, "").unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        assert_eq!(locate(Some(empty.path().into()), wsl.path()), Some(program));
    }

    #[test]
    #[ignore = "needs REKINDLE_CORPUS, a folder with nvidia-smi/*.csv from nvidia_gpu_exporter's captures"]
    fn corpus_of_real_captures_parses() {
        let corpus = PathBuf::from(env::var_os("REKINDLE_CORPUS").unwrap()).join("nvidia-smi");
        for (file, name, driver, capability) in [
            ("h100-mig-590.csv", "H100", "590.48.01", version(9, 0)),
            ("h200-590.csv", "H200", "590.48.01", version(9, 0)),
            ("rtx2080s-linux-610.csv", "2080", "610.57.04", version(7, 5)),
            ("rtx2080s-windows-610.csv", "2080", "610.62", version(7, 5)),
        ] {
            let answer = parse(&fs::read_to_string(corpus.join(file)).unwrap(), &FIELDS);
            let [gpu] = &answer.gpus[..] else { panic!("{file}: {answer:?}") };
            assert!(
                gpu.name.as_ref().unwrap().contains(name) && gpu.memory_total_mib >= Some(8192),
                "{gpu:?}"
            );
            assert_eq!(
                (gpu.index, gpu.driver_version.as_deref(), gpu.compute_capability),
                (Some(0), Some(driver), Some(capability))
            );
            assert!(answer.errors.is_empty() && !answer.output.contains("serial"), "{answer:?}");
        }
    }
}
