//! The expected values, in `f64` on the host, with none of candle's arithmetic.

pub struct Matrix {
    pub columns: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn rows(&self) -> impl Iterator<Item = &[f64]> {
        self.values.chunks(self.columns)
    }

    /// One entry of `self × other`.
    pub fn product_at(&self, other: &Self, row: usize, column: usize) -> f64 {
        let down = other.values[column..].iter().step_by(other.columns);
        self.values[row * self.columns..][..self.columns].iter().zip(down).map(|(a, b)| a * b).sum()
    }

    pub fn times(&self, other: &Self) -> Self {
        let (rows, columns) = (self.values.len() / self.columns, other.columns);
        Self {
            columns,
            values: (0..rows * columns)
                .map(|at| self.product_at(other, at / columns, at % columns))
                .collect(),
        }
    }

    pub fn transposed(&self) -> Self {
        let column = |column| self.rows().map(move |row| row[column]);
        Self {
            columns: self.values.len() / self.columns,
            values: (0..self.columns).flat_map(column).collect(),
        }
    }

    /// As one column.
    pub fn row_sums(&self) -> Self {
        Self { columns: 1, values: self.rows().map(|row| row.iter().sum()).collect() }
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self { columns: self.columns, values: self.values.iter().copied().map(function).collect() }
    }
}

/// The gradient of `sum(tanh(inputs × weights))` by `weights`.
pub fn tanh_gradient(inputs: &Matrix, weights: &Matrix) -> Matrix {
    inputs.transposed().times(&inputs.times(weights).map(|sum| 1. - sum.tanh().powi(2)))
}

/// For one head.
pub fn attention(queries: &Matrix, keys: &Matrix, values: &Matrix) -> Matrix {
    let mut weights =
        queries.times(&keys.transposed()).map(|score| (score / (keys.columns as f64).sqrt()).exp());
    for row in weights.values.chunks_mut(weights.columns) {
        let sum: f64 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight /= sum);
    }
    weights.times(values)
}
