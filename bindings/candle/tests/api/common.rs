//! Holds a fused function and its gradients against a composed one, which candle works out in f64 on the CPU.

use candle_core::{DType, Device, Result, Tensor, Var};

pub const EPS: f64 = 1e-5;
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn on_each_device(test: impl Fn(&Device) -> Result<()>) -> Result<()> {
    test(&Device::Cpu)?;
    if cfg!(feature = "cuda") { test(&Device::new_cuda(0)?) } else { Ok(()) }
}

/// Scattered f32 values in [-1.5, 2.5], the same in each run.
pub fn values(shape: &[usize], seed: usize, device: &Device) -> Result<Tensor> {
    let value = |at: usize| (((at + 1) * (at + 7 * seed + 1)) as f64).sin() as f32 * 2.0 + 0.5;
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, device)
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

pub fn agree<const N: usize>(
    shapes: [&[usize]; N],
    fused: impl Fn([&Tensor; N]) -> Result<Tensor>,
    composed: impl Fn([&Tensor; N]) -> Result<Tensor>,
) -> Result<()> {
    agree_in([DType::F32; N], shapes, fused, composed)
}

pub fn agree_in<const N: usize>(
    dtypes: [DType; N],
    shapes: [&[usize]; N],
    fused: impl Fn([&Tensor; N]) -> Result<Tensor>,
    composed: impl Fn([&Tensor; N]) -> Result<Tensor>,
) -> Result<()> {
    let input = |at: usize| values(shapes[at], at, &Device::Cpu)?.to_dtype(dtypes[at]);
    let inputs = (0..N).map(input).collect::<Result<Vec<_>>>()?;
    let moved = |to: &dyn Fn(&Tensor) -> Result<Tensor>| inputs.iter().map(to).collect::<Result<Vec<_>>>();
    let expected = differentiate(&moved(&|input| input.to_dtype(DType::F64))?, &composed, dtypes[0])?;
    on_each_device(|device| {
        let inputs = moved(&|input| input.to_device(device))?;
        let check = |what: &str, actual: &Tensor, expected: &Tensor| -> Result<()> {
            assert_eq!(actual.dims(), expected.dims(), "the shape of {what}");
            let error = relative_error(actual, expected)?;
            assert!(error <= bound(dtypes[0]), "{what} is off by {error:e} for {dtypes:?} {shapes:?} on {device:?}");
            Ok(())
        };
        check("the untracked result", &fused(std::array::from_fn(|at| &inputs[at]))?, &expected.result)?;
        let actual = differentiate(&inputs, &fused, dtypes[0])?;
        check("the result", &actual.result, &expected.result)?;
        let gradients = actual.gradients.iter().zip(&expected.gradients);
        gradients
            .enumerate()
            .try_for_each(|(at, (actual, expected))| check(&format!("gradient {at}"), actual, expected))
    })
}

/// What the manual promises of gradients.
fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1e-5,
    }
}

struct Differentiated {
    result: Tensor,
    gradients: Vec<Tensor>,
}

/// The result's own gradient is one that `dtype` holds exactly.
fn differentiate<const N: usize>(
    inputs: &[Tensor],
    function: impl Fn([&Tensor; N]) -> Result<Tensor>,
    dtype: DType,
) -> Result<Differentiated> {
    let variables = inputs.iter().map(Var::from_tensor).collect::<Result<Vec<_>>>()?;
    let result = function(std::array::from_fn(|at| variables[at].as_tensor()))?;
    let dy = values(result.dims(), N, &Device::Cpu)?.to_dtype(dtype)?.to_dtype(result.dtype())?;
    let store = (&result * dy.to_device(result.device())?)?.backward()?;
    let gradients = variables.iter().map(|variable| store.get(variable).expect("each input has a gradient").clone());
    Ok(Differentiated { result, gradients: gradients.collect() })
}

fn relative_error(actual: &Tensor, expected: &Tensor) -> Result<f64> {
    let length = |values: &Tensor| values.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
    Ok(length(&(actual.to_device(&Device::Cpu)?.to_dtype(DType::F64)? - expected)?)? / length(expected)?)
}
