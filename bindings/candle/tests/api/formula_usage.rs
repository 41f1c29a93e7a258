//! Formulas: the types of results, unusual backward passes, and mistakes.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Module, Result, Shape, Tensor, Var};
use mvn_candle::{Formula, LayerNorm};

use crate::common::{assert_refused, on_each_device, values};

/// A copy that has no gradient. Its count shows whether the graph is still held.
#[derive(Clone, Default)]
struct NoGradient(Arc<()>);

impl CustomOp1 for NoGradient {
    fn name(&self) -> &'static str {
        "no-gradient"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }
}

/// x, and two results whose sums have the gradients 2 and 3.
fn two_results(device: &Device) -> Result<(Var, [Tensor; 2])> {
    let x = Var::from_tensor(&values(&[4], 0, device)?)?;
    let results = Formula::new("a = x * 2; b = mean(x) * 12")?.evaluate(&[("x", &x)])?;
    Ok((x, results))
}

fn gradient(loss: &Tensor, x: &Var) -> Result<Vec<f32>> {
    loss.backward()?.get(x).expect("x has a gradient").to_vec1()
}

#[test]
fn results_take_their_types_from_the_text() -> Result<()> {
    let formula = Formula::new("y = rms(w * x); z = y as f16; m = mean(x)")?;
    on_each_device(|device| {
        // With axes in front, w would have the whole shape, and give y its type.
        let (w, x) = (values(&[3, 8], 0, device)?, values(&[1, 3, 8], 1, device)?.to_dtype(DType::BF16)?);
        let results = formula.evaluate(&[("w", &w), ("x", &x)])?;
        assert!(results.iter().all(|result| !result.track_op()));
        let expected = [(DType::BF16, vec![1, 3, 8]), (DType::F16, vec![1, 3, 8]), (DType::F32, vec![1, 3, 1])];
        assert_eq!(results.map(|result| (result.dtype(), result.dims().to_vec())), expected);
        Ok(())
    })
}

#[test]
fn an_empty_batch_gives_a_weight_a_gradient_of_zero() -> Result<()> {
    let (x, weight) = (values(&[2, 0, 2], 0, &Device::Cpu)?, Var::new(&[1f32, 2.], &Device::Cpu)?);
    let [y] = Formula::new("y = rms(x) * weight")?.evaluate(&[("x", &x), ("weight", &weight)])?;
    assert_eq!((y.dims(), gradient(&y, &weight)?), (x.dims(), vec![0.0; 2]));
    Ok(())
}

#[test]
fn each_pass_over_a_graph_has_only_its_own_gradients() -> Result<()> {
    on_each_device(|device| {
        let (x, [a, b]) = two_results(device)?;
        let both = (a.sum_all()? + b.sum_all()?)?;
        std::thread::scope(|scope| {
            for (loss, expected) in [(&a, 2.0), (&b, 3.0), (&both, 5.0)] {
                let x = &x;
                scope.spawn(move || (0..50).for_each(|_| assert_eq!(gradient(loss, x).unwrap(), [expected; 4])));
            }
        });
        Ok(())
    })
}

#[test]
fn a_failed_pass_leaves_nothing_for_the_next() -> Result<()> {
    on_each_device(|device| {
        let (x, [a, b]) = two_results(device)?;
        let failing = b.to_device(&Device::Cpu)?.apply_op1(NoGradient::default())?.to_device(device)?.sum_all()?;
        // In one of these, candle comes to `a` before it fails.
        for loss in [(&failing + a.sum_all()?)?, (a.sum_all()? + &failing)?] {
            assert_refused(loss.backward(), "no-gradient");
            assert_eq!(gradient(&b, &x)?, [3.0; 4]);
        }
        Ok(())
    })
}

#[test]
fn the_graph_ends_with_the_results() -> Result<()> {
    let (marker, variable) = (NoGradient::default(), Var::new(&[1f32, 2.], &Device::Cpu)?);
    let x = variable.apply_op1(marker.clone())?;
    let inputs = ["a", "b", "c", "d"].map(|name| (name, &x));
    let results = Formula::new("sum = a + b; y = rms(sum) * c + d")?.evaluate::<2>(&inputs)?;
    assert_refused(results[1].backward(), "no-gradient");
    drop(x);
    assert_eq!(Arc::strong_count(&marker.0), 2);
    drop(results);
    assert_eq!(Arc::strong_count(&marker.0), 1);
    Ok(())
}

#[test]
fn an_input_that_the_loss_does_not_depend_on_gets_nothing_or_zeros() -> Result<()> {
    let formula = Formula::new("a = rms(x); b = rms(z)")?;
    on_each_device(|device| {
        let (x, z) = (Var::from_tensor(&values(&[4], 1, device)?)?, Var::from_tensor(&values(&[4], 0, device)?)?);
        let [a, _] = formula.evaluate(&[("x", &x), ("z", &z.tanh()?)])?;
        assert_eq!(gradient(&a, &z)?, [0.0; 4]);
        let [a, _] = formula.evaluate(&[("x", &x), ("z", &z)])?;
        assert!(a.backward()?.get(&z).is_none());
        let [a, b] = formula.evaluate(&[("x", &x.as_detached_tensor()), ("z", &z)])?;
        assert_eq!((a.track_op(), b.track_op()), (false, true));
        Ok(())
    })
}

#[test]
fn a_storage_that_is_read_twice_may_be_set_by_another_thread() -> Result<()> {
    let (formula, start) = (Formula::new("y = rms(a) * b")?, values(&[2, 8], 0, &Device::Cpu)?);
    let (packed, (done, finished)) = (Var::from_tensor(&start)?, mpsc::channel());
    let (a, b) = (packed.as_detached_tensor().get(0)?, packed.as_detached_tensor().get(1)?);
    let layer = LayerNorm::new(a.clone(), b.clone(), 0.0);
    let reader = thread::spawn(move || {
        let call = |_| formula.evaluate::<1>(&[("a", &a), ("b", &b)]).and(layer.forward(&a)).map(drop);
        done.send((0..1000).try_for_each(call))
    });
    thread::spawn(move || while !reader.is_finished() && packed.set(&start).is_ok() {});
    finished.recv_timeout(Duration::from_secs(60)).expect("the threads are deadlocked")
}

#[test]
fn only_a_gradient_through_a_quantizer_is_refused() -> Result<()> {
    let formula = Formula::new("y = x * 2; s = amax(x) / 448; q = (x / s) as f8e4m3")?;
    on_each_device(|device| {
        let x = Var::from_tensor(&values(&[4], 0, device)?)?;
        let [y, scale, _] = formula.evaluate(&[("x", &x)])?;
        assert_eq!(gradient(&y, &x)?, [2.0; 4]);
        assert_refused(scale.backward(), "`amax` has no gradient");
        Ok(())
    })?;
    let x = Var::from_tensor(&values(&[4], 0, &Device::Cpu)?)?;
    let [_, _, q] = formula.evaluate(&[("x", &x)])?;
    assert_refused(q.backward(), "a quantized output has no gradient");
    Ok(())
}

#[test]
fn a_second_derivative_through_several_results_is_refused() -> Result<()> {
    on_each_device(|device| {
        let (x, [a, _]) = two_results(device)?;
        assert_refused(a.backward()?.get(&x).unwrap().backward(), "second derivative");
        Ok(())
    })
}

#[test]
fn mistakes_name_their_cause() -> Result<()> {
    assert_refused(Formula::new("y = sillu(rms(x))"), "did you mean `silu`?");
    let formula = Formula::new("y = rms(x) * w")?;
    on_each_device(|device| {
        let (x, w) = (values(&[2, 4, 8], 0, device)?, values(&[8], 1, device)?);
        let (evaluate, both) = (Formula::evaluate::<1>, [("x", &x), ("w", &w)]);
        assert_refused(evaluate(&formula, &[("x", &x)]), "w is an input of the formula, and is missing");
        assert_refused(evaluate(&formula, &[("x", &x), ("y", &w)]), "y is not an input of the formula, which has x, w");
        assert_refused(evaluate(&formula.clone().with_scalar("v", 1.0), &both), "v is not an input");
        assert_refused(evaluate(&formula.clone().with_scalar("w", 1.0), &both), "w is given more than once");
        assert_refused(evaluate(&formula.clone().with_scalar("w", 1.0).with_scalar("x", 1.0), &[]), "a tensor");
        assert_refused(formula.evaluate::<2>(&both), "gives [y], but the call takes 2");
        assert_refused(evaluate(&formula, &[("x", &x), ("w", &w.to_dtype(DType::F64)?)]), "w is f64");
        assert_refused(evaluate(&formula, &[("x", &x.t()?), ("w", &w)]), "[2, 8, 4]");
        assert_refused(evaluate(&formula.clone().with_axes(&[3]), &both), "axis 3");
        assert_refused(evaluate(&formula.clone().with_groups(3, -1), &both), "groups");
        assert_refused(evaluate(&formula.clone().with_eps(-1.0), &both), "epsilon");
        assert_refused(evaluate(&Formula::new("y = (rms(x) * w) as i8")?, &both), "y would be i8");
        if device.is_cuda() {
            assert_refused(evaluate(&formula, &[("x", &x), ("w", &w.to_device(&Device::Cpu)?)]), "device mismatch");
        }
        Ok(())
    })
}
