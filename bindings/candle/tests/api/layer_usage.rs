//! Layers: loading, freezing, empty batches and mistakes.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use mvn_candle::{GroupNorm, InstanceNorm, LayerNorm, RmsNorm};

use crate::common::{EPS, assert_refused, on_each_device, values};

#[test]
fn loaders_make_the_variables_that_candles_do() -> Result<()> {
    let (ours, theirs) = (VarMap::new(), VarMap::new());
    let vb = VarBuilder::from_varmap(&ours, DType::F32, &Device::Cpu);
    mvn_candle::layer_norm(3, EPS, vb.pp("layer"))?;
    mvn_candle::layer_norm_no_bias(3, EPS, vb.pp("no_bias"))?;
    mvn_candle::rms_norm(3, EPS, vb.pp("rms"))?;
    mvn_candle::group_norm(2, 4, EPS, vb.pp("group"))?;
    mvn_candle::instance_norm(5, EPS, vb.pp("instance"))?;
    let vb = VarBuilder::from_varmap(&theirs, DType::F32, &Device::Cpu);
    candle_nn::layer_norm(3, EPS, vb.pp("layer"))?;
    candle_nn::layer_norm_no_bias(3, EPS, vb.pp("no_bias"))?;
    candle_nn::rms_norm(3, EPS, vb.pp("rms"))?;
    candle_nn::group_norm(2, 4, EPS, vb.pp("group"))?;
    candle_nn::group_norm(5, 5, EPS, vb.pp("instance"))?;

    let contents = |map: &VarMap| -> Result<std::collections::BTreeMap<_, _>> {
        map.data().lock().unwrap().iter().map(|(name, var)| Ok((name.clone(), var.to_vec1::<f32>()?))).collect()
    };
    assert_eq!(contents(&ours)?, contents(&theirs)?);
    Ok(())
}

#[test]
fn a_loaded_layer_sees_updates_to_its_variables() -> Result<()> {
    on_each_device(|device| {
        let mut map = VarMap::new();
        let norm = mvn_candle::rms_norm(2, 0.0, VarBuilder::from_varmap(&map, DType::F32, device))?;
        map.set_one("weight", Tensor::new(&[3f32, 5.], device)?)?;
        assert_eq!(norm.forward(&Tensor::new(&[2f32, -2.], device)?)?.to_vec1::<f32>()?, [3., -5.]);
        Ok(())
    })
}

#[test]
fn a_used_layer_follows_changes_of_its_form_and_of_x() -> Result<()> {
    on_each_device(|device| {
        let norm = RmsNorm::new(Tensor::new(&[9f32, 3., 5.], device)?.narrow(0, 1, 2)?, 0.0);
        let x = Tensor::new(&[[1f32, 1.], [2., -2.], [-4., -4.]], device)?;
        assert_eq!(norm.forward(&x)?.to_vec2::<f32>()?, [[3., 5.], [3., -5.], [-3., -5.]]);
        assert_eq!(norm.forward(&x.get(1)?)?.to_vec1::<f32>()?, [3., -5.]);
        let column = x.get_on_dim(1, 1)?.narrow(0, 1, 1)?.broadcast_as(2)?;
        assert_eq!(norm.forward(&column)?.to_vec1::<f32>()?, [-3., -5.]);
        assert_eq!(norm.forward(&x.to_dtype(DType::F16)?)?.dtype(), DType::F16);
        assert!(norm.forward(Var::from_tensor(&x)?.as_tensor())?.track_op());
        assert_eq!(norm.with_scale_offset(1.0).forward(&x.get(1)?)?.to_vec1::<f32>()?, [4., -6.]);
        Ok(())
    })
}

#[test]
fn only_tracked_inputs_get_gradients() -> Result<()> {
    on_each_device(|device| {
        let inputs = [&[[2f32, -2.]], &[[3., 5.]], &[[0., 1.]]].map(|values| Tensor::new(values, device).unwrap());
        for (tracked, expected) in [[0f32, 0.], [1., -1.], [1., 1.]].into_iter().enumerate() {
            let mut inputs = inputs.clone();
            inputs[tracked] = Var::from_tensor(&inputs[tracked])?.into_inner();
            let store = LayerNorm::new(inputs[1].clone(), inputs[2].clone(), 0.0).forward(&inputs[0])?.backward()?;
            assert_eq!(store.get(&inputs[tracked]).unwrap().to_vec2::<f32>()?, [expected]);
            assert_eq!(inputs.iter().filter(|input| store.get(input).is_some()).count(), 1);
        }
        Ok(())
    })
}

#[test]
fn a_loss_on_the_sum_reaches_only_its_terms_and_is_summed_in_f32() -> Result<()> {
    on_each_device(|device| {
        let variable = |shape: &[usize]| Var::from_tensor(&values(shape, 0, device)?.to_dtype(DType::BF16)?);
        let (x, residual, weight, bias) = (variable(&[4096, 8])?, variable(&[8])?, variable(&[8])?, variable(&[8])?);
        let layer = LayerNorm::new(weight.as_tensor().clone(), bias.as_tensor().clone(), EPS);
        let store = layer.forward_residual(&x, &residual)?.1.backward()?;
        assert_eq!(store.get(&residual).unwrap().to_dtype(DType::F32)?.to_vec1::<f32>()?, [4096.0; 8]);
        assert_eq!([&x, &weight, &bias].map(|input| store.get(input).is_some()), [true, false, false]);
        Ok(())
    })
}

#[test]
fn an_empty_batch_gives_an_empty_result() -> Result<()> {
    on_each_device(|device| {
        let x = values(&[2, 4, 8], 0, device)?;
        let rows = RmsNorm::new(values(&[8], 1, device)?, EPS);
        assert_eq!(rows.forward(&x.narrow(1, 4, 0)?)?.dims(), [2, 0, 8]);
        assert_eq!(InstanceNorm::new_no_affine(4, EPS).forward(&x.narrow(0, 2, 0)?)?.dims(), [0, 4, 8]);
        Ok(())
    })
}

#[test]
fn mistakes_name_their_cause() -> Result<()> {
    on_each_device(|device| {
        let (x, weight) = (values(&[2, 4, 8], 0, device)?, values(&[8], 1, device)?);
        let norm = RmsNorm::new(weight.clone(), EPS);
        assert_refused(norm.forward(&x.to_dtype(DType::F64)?), "x is f64");
        assert_refused(norm.forward(&x.to_dtype(DType::U8)?), "x is u8");
        assert_refused(norm.forward(&x.t()?), "scale");
        assert_refused(norm.forward(&x.narrow(2, 0, 1)?), "x's shape [2, 4, 1]");
        assert_refused(RmsNorm::new(weight.unsqueeze(0)?, EPS).forward(&weight), "x's shape [8]");
        assert_refused(norm.clone().with_scale_offset(f64::NAN).forward(&x), "scale_offset is NaN");
        assert_refused(InstanceNorm::new_no_affine(4, EPS).with_scale_offset(1.0).forward(&x), "needs a scale");
        assert_refused(norm.forward(&values(&[], 0, device)?), "scalar");
        assert_refused(norm.forward(&values(&[1; 9], 0, device)?), "9 axes");
        assert_refused(norm.forward_residual(&x, &x.t()?), "broadcast");
        assert_refused(norm.clone().with_alpha(0.5).forward(&x), "alpha");
        assert_refused(RmsNorm::new(weight.clone(), -1.0).forward(&x), "epsilon");
        assert_refused(GroupNorm::new(weight.clone(), weight.clone(), 8, 3, EPS), "must divide");
        assert_refused(InstanceNorm::new_no_affine(8, EPS).forward(&x), "8 channels");
        assert_refused(InstanceNorm::new_no_affine(8, EPS).forward(&weight), "3 axes");
        if device.is_cuda() {
            assert_refused(norm.forward(&x.to_device(&Device::Cpu)?), "device mismatch");
        }
        Ok(())
    })
}

#[test]
fn a_second_derivative_is_refused() -> Result<()> {
    on_each_device(|device| {
        let x = Var::from_tensor(&values(&[2, 8], 0, device)?)?;
        let store = RmsNorm::new(values(&[8], 1, device)?, EPS).forward(&x)?.backward()?;
        assert_refused(store.get(&x).unwrap().backward(), "second derivative");
        Ok(())
    })
}
