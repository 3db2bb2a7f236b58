use candle_core::{Device, Result, Tensor, bail};

use crate::indices;

/// Integer labels, each of which is a class or is ignored.
pub struct Labels {
    pub rows: usize,
    pub targets: Vec<Target>,
}

/// A row whose label is not ignored.
#[derive(Clone, Copy)]
pub struct Target {
    pub row: usize,
    pub class: usize,
}

impl Labels {
    pub fn read(labels: &Tensor, ignored_label: i64, classes: usize) -> Result<Self> {
        let mut targets = Vec::new();
        for (row, label) in indices::read(labels)?.into_iter().enumerate() {
            match usize::try_from(label) {
                _ if label == ignored_label => {}
                Ok(class) if class < classes => targets.push(Target { row, class }),
                _ => bail!(
                    "row {row} has the label {label}, and the classes are 0..{classes}; to pass over it, \
                     use `CrossEntropy::ignore_label`"
                ),
            }
        }
        Ok(Self { rows: labels.elem_count(), targets })
    }

    /// Two columns: each row's class, which is 0 for an ignored one, and whether it counts.
    pub fn columns(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        let mut labels = vec![-1; self.rows];
        for target in &self.targets {
            labels[target.row] = target.class as i64;
        }
        let labels = Tensor::from_vec(labels, (self.rows, 1), device)?;
        let zeros = labels.zeros_like()?;
        Ok((labels.maximum(&zeros)?, labels.ge(&zeros)?))
    }
}
