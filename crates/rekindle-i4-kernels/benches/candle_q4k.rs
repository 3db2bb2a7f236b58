//! candle's Q4K, as a peer. Each request is a batch size.

mod support;

use candle_core::{
    Device, Tensor,
    quantized::{GgmlDType, QMatMul, QTensor},
};
use support::{SIDE, serve, time};

fn main() {
    let random = |rows| Tensor::randn(0f32, 1., (rows, SIDE), &Device::Cpu).unwrap();
    let layer = std::cell::LazyCell::new(|| {
        QMatMul::from_qtensor(QTensor::quantize(&random(SIDE), GgmlDType::Q4K).unwrap()).unwrap()
    });
    serve(|batch| {
        let (xs, layer) = (random(batch.parse().unwrap()), &*layer);
        time(|| drop(xs.apply(layer).unwrap()))
    });
}
