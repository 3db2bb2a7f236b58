//! Tables and figures for people.

use std::fmt;

use indicatif::DecimalBytes;
// Stored text may hold anything, and a terminal would obey its control characters.
pub use rekindle::curves::text::printable;
use rekindle::{
    checkpoint::{CheckpointInfo, TensorInfo},
    curves::text::{figure, shortened},
};

/// The longest cell. `--json` has everything whole.
const CELL_WIDTH: usize = 100;

/// Columns that line up under their titles. One with nothing in it is left out.
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let rows = rows.into_iter().map(|row| row.map(|text| shortened(&text, CELL_WIDTH)));
        Self([titles.map(String::from)].into_iter().chain(rows).collect())
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_used = |column: &usize| self.0[1..].iter().any(|row| !row[*column].is_empty());
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let columns = Vec::from_iter((0..N).filter(is_used).map(|c| (c, width(c).unwrap_or(0))));
        for row in &self.0 {
            let cells = columns.iter().map(|&(column, width)| format!("{:width$}  ", row[column]));
            let line = String::from_iter(cells);
            if !line.trim().is_empty() {
                writeln!(f, "{}", line.trim_end())?;
            }
        }
        Ok(())
    }
}

pub fn history(checkpoints: &[CheckpointInfo], head: Option<&CheckpointInfo>) -> Table<7> {
    let row = |info: &CheckpointInfo| {
        let marks = [
            (head == Some(info), "head"),
            (info.pinned, "pinned"),
            (info.damaged, "damaged"),
            (info.abandoned, "abandoned"),
        ];
        let marks = marks.into_iter().filter_map(|(is_set, mark)| is_set.then_some(mark));
        [
            info.step.to_string(),
            Vec::from_iter(marks).join(", "),
            info.label.clone().unwrap_or_default(),
            saved(info),
            size(info.size),
            metrics(info).join(" "),
            info.id.clone(),
        ]
    };
    Table::new(
        ["STEP", "", "LABEL", "SAVED (UTC)", "SIZE", "METRICS", "ID"],
        checkpoints.iter().map(row),
    )
}

pub fn saved(info: &CheckpointInfo) -> String {
    info.created.strftime("%F %T").to_string()
}

/// `NAME=VALUE` for the metrics that the save was given, and then for those recorded at its step.
pub fn metrics(info: &CheckpointInfo) -> Vec<String> {
    let given = info.metrics.iter().map(|(name, value)| format!("{name}={}", *value as f32));
    let recorded = info.recorded.iter().filter(|(name, _)| !info.metrics.contains_key(*name));
    given.chain(recorded.map(|(name, value)| format!("{name}={}", figure(*value)))).collect()
}

pub fn layout(tensor: &TensorInfo) -> String {
    format!("{} {:?}", tensor.dtype.as_str(), tensor.shape)
}

pub fn size(bytes: u64) -> String {
    DecimalBytes(bytes).to_string()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
