//! The candle layer.

use rekindle_i4_kernels::{
    I4Linear,
    candle_core::{DType, Device::Cpu, Result, Tensor, Var},
};

fn normal(rng: &mut fastrand::Rng, rows: usize, cols: usize) -> Result<Tensor> {
    let mut draw =
        || (-2. * (1. - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    Tensor::from_iter((0..rows * cols).map(|_| draw()), &Cpu)?.reshape((rows, cols))
}

#[test]
fn the_error_is_what_the_docs_say() -> Result<()> {
    let rng = &mut fastrand::Rng::with_seed(1);
    let (weight, xs) = (normal(rng, 128, 4096)?, normal(rng, 64, 4096)?);
    let exact = xs.matmul(&weight.t()?)?;
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let error = norm(&(xs.apply(&I4Linear::new(&weight, None)?)? - &exact)?)? / norm(&exact)?;
    assert!((0.215..0.225).contains(&error), "{error}");
    Ok(())
}

#[test]
fn it_takes_the_shapes_views_and_dtypes_that_a_linear_layer_does() -> Result<()> {
    let weight = Tensor::new(&[[7f32, 1.], [0., -7.], [7., 7.]], &Cpu)?;
    let layer = I4Linear::new(&weight, Some(Tensor::new(&[1f32, 2., 3.], &Cpu)?))?;
    let xs = Tensor::new(&[[0f32, 0.], [7., 2.], [1., -7.]], &Cpu)?;
    let expected = [[52., -12., 66.], [1., 51., -39.]];
    assert_eq!(xs.narrow(0, 1, 2)?.apply(&layer)?.to_vec2::<f32>()?, expected);
    assert_eq!(xs.t()?.contiguous()?.t()?.get(1)?.apply(&layer)?.to_vec1::<f32>()?, expected[0]);
    let out = xs.to_dtype(DType::BF16)?.unsqueeze(0)?.apply(&layer)?;
    assert_eq!((out.dims(), out.dtype()), (&[1, 3, 3][..], DType::BF16));
    assert_eq!(xs.narrow(0, 0, 0)?.apply(&layer)?.dims(), [0, 3]);
    assert!(xs.t()?.apply(&layer).unwrap_err().to_string().contains("ends in 2"));
    assert!(Var::from_tensor(&xs)?.apply(&layer)?.backward().is_err());
    assert!(I4Linear::new(&Tensor::zeros((2, 0), DType::F32, &Cpu)?, None).is_err());
    Ok(())
}
