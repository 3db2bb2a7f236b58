//! Lets an update rule be written once, and run on single values or on whole tensors.

use candle_core::{Error, Tensor};

/// The operations of an update. Each rounds as candle's own does, so both forms give the same bits.
pub trait Number: Sized {
    fn affine(&self, factor: f64, offset: f64) -> Self;
    fn plus(&self, other: &Self) -> Self;
    fn minus(&self, other: &Self) -> Self;
    fn times(&self, other: &Self) -> Self;
    fn over(&self, other: &Self) -> Self;
    fn at_least(&self, other: &Self) -> Self;
    fn root(&self) -> Self;

    #[inline(always)]
    fn scaled(&self, factor: f64) -> Self {
        self.affine(factor, 0.)
    }
}

macro_rules! binary {
    ($($name:ident: |$a:ident, $b:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(&self, other: &Self) -> Self {
            let ($a, $b) = (self, other);
            $body
        }
    )*};
}

impl Number for f32 {
    #[inline(always)]
    fn affine(&self, factor: f64, offset: f64) -> Self {
        self * factor as f32 + offset as f32
    }

    #[inline(always)]
    fn root(&self) -> Self {
        self.sqrt()
    }

    binary! {
        plus: |a, b| a + b;
        minus: |a, b| a - b;
        times: |a, b| a * b;
        over: |a, b| a / b;
        at_least: |a, b| if a < b { *b } else { *a };
    }
}

/// A tensor, or the message of the first operation that failed on the way to it.
pub struct Deferred(Result<Tensor, String>);

impl Deferred {
    pub fn new(tensor: &Tensor) -> Self {
        Self(Ok(tensor.detach()))
    }

    pub fn get(self) -> Result<Tensor, Error> {
        self.0.map_err(Error::Msg)
    }

    fn map(&self, op: impl FnOnce(&Tensor) -> Result<Tensor, Error>) -> Self {
        Self(self.0.clone().and_then(|tensor| op(&tensor).map_err(|error| error.to_string())))
    }

    fn zip(&self, other: &Self, op: fn(&Tensor, &Tensor) -> Result<Tensor, Error>) -> Self {
        other.0.as_ref().map_or_else(|error| Self(Err(error.clone())), |b| self.map(|a| op(a, b)))
    }
}

impl Number for Deferred {
    fn affine(&self, factor: f64, offset: f64) -> Self {
        self.map(|tensor| tensor.affine(factor, offset))
    }

    fn root(&self) -> Self {
        self.map(Tensor::sqrt)
    }

    binary! {
        plus: |a, b| a.zip(b, Tensor::add);
        minus: |a, b| a.zip(b, Tensor::sub);
        times: |a, b| a.zip(b, Tensor::mul);
        over: |a, b| a.zip(b, Tensor::div);
        at_least: |a, b| a.zip(b, |a, b| a.maximum(b));
    }
}
