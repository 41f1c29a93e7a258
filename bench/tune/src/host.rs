//! What a call costs the host.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use mvn_codegen::ptx::print_module;
use mvn_codegen::{Call, PerOperand, Plan, Role};
use mvn_runtime::cuda::{Raw, describe};
use mvn_runtime::cudarc::driver::{CudaContext, CudaStream, DevicePtr, result, sys};
use mvn_runtime::half::bf16;
use mvn_runtime::{Args, DType, Layout, Norm};

use crate::suite::Case;

/// Fewer than the driver queues, so that the GPU never holds the host up.
const BURST: u32 = 200;
const BURSTS: usize = 201;

pub fn report(context: &Arc<CudaContext>, cases: &[Case]) -> Result<()> {
    let stream = context.new_stream()?;
    cases.iter().try_for_each(|case| first_call(&stream, case))?;
    launch(&stream)
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn first_call(stream: &Arc<CudaStream>, case: &Case) -> Result<()> {
    let (norm, layout) = case.operation()?;
    let problem = norm.problem(&layout)?;
    let (spec, sizes) = (&problem.spec, problem.sizes(problem.batch.unwrap_or(1), 1));
    let mut buffers = Vec::new();
    for tensor in spec.tensors() {
        let bytes = problem.span(tensor, sizes) as usize * spec.dtype(tensor).bytes();
        buffers.push((tensor, stream.alloc_zeros::<u8>(bytes)?));
    }
    let unfilled = case.formula()?.as_ref().map_or_else(Args::new, Args::of);
    stream.synchronize()?;

    let start = Instant::now();
    let mut prepared = norm.prepare(stream.context(), &layout)?.with_workspace(stream)?;
    let args = buffers.iter_mut().fold(unfilled, |args, (tensor, buffer)| {
        let (name, dtype) = (problem.name(*tensor), spec.dtype(*tensor));
        match (spec.role(*tensor), spec.outputs().has(*tensor)) {
            (Some(role), true) => args.output_bytes(role, dtype, buffer),
            (Some(role), false) => args.input_bytes(role, dtype, &*buffer),
            (None, true) => args.output_bytes_of(name, dtype, buffer),
            (None, false) => args.input_bytes_of(name, dtype, &*buffer),
        }
    });
    prepared.launch(stream, args)?;
    stream.synchronize()?;
    let first = start.elapsed();

    let plan = Plan::new(&problem, &describe(stream.context())?)?;
    let generate = |variant: &mvn_codegen::Variant| {
        let once = |_| {
            let start = Instant::now();
            std::hint::black_box(print_module(variant.sm, [&variant.generate()]));
            start.elapsed().as_secs_f64() * 1e3
        };
        median((0..21).map(once).collect())
    };
    let (kernels, slowest) = (plan.variants().len(), plan.variants().iter().map(generate).fold(0.0, f64::max));
    println!("{:16} {kernels} kernels, slowest generated in {slowest:.2} ms; first call {first:.0?}", case.name);
    Ok(())
}

/// Launches one kernel with the same arguments bare, raw and safe, in alternating bursts.
fn launch(stream: &Arc<CudaStream>) -> Result<()> {
    const LEN: usize = 4096;
    let (norm, layout) = (Norm::rms(), Layout::new(DType::BF16, &[1, LEN]).scale(DType::BF16, &[LEN]));
    let prepared = norm.prepare(stream.context(), &layout)?;
    let (x, scale, mut y) = (stream.alloc_zeros::<bf16>(LEN)?, stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?);
    let mut addresses = PerOperand::default();
    for (role, buffer) in [(Role::X, &x), (Role::Scale, &scale), (Role::Y, &y)] {
        addresses[role] = buffer.device_ptr(stream).0;
    }

    let problem = norm.problem(&layout)?;
    let plan = Plan::new(&problem, &describe(stream.context())?)?;
    let mut planned = None;
    plan.dispatch::<anyhow::Error>(
        &Call { addresses, sizes: problem.sizes(1, 1), epsilon: 1e-5, alpha: 0.0 },
        |variant, _, params| {
            planned = Some((&plan.variants()[variant], *params));
            Ok(())
        },
    )?;
    let (variant, mut params) = planned.ok_or_else(|| anyhow::anyhow!("the plan launches nothing"))?;
    let kernel = variant.generate();
    let text = CString::new(print_module(variant.sm, [&kernel]))?;
    // SAFETY: the text is PTX that ends in NUL, and has this entry.
    let function = unsafe {
        result::module::get_function(result::module::load_data(text.as_ptr().cast())?, CString::new(&*kernel.name)?)?
    };
    let mut pointers = params.each_mut().map(|param| std::ptr::from_mut(param).cast());
    let mut attribute = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: 1,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: kernel.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: kernel.shared_bytes,
        hStream: stream.cu_stream(),
        attrs: &mut attribute,
        numAttrs: variant.is_dependent().into(),
    };

    let burst = |launch: &mut dyn FnMut() -> Result<()>| -> Result<f64> {
        stream.synchronize()?;
        let start = Instant::now();
        (0..BURST).try_for_each(|_| launch())?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(BURST))
    };
    let raw = |role| Raw::<bf16>::new(addresses[role], LEN);
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..BURSTS {
        // SAFETY: these are the plan's own parameters, for buffers that outlive the launches.
        samples[0].push(burst(&mut || unsafe {
            Ok(sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut()).result()?)
        })?);
        // SAFETY: the same buffers, on the only stream that uses them.
        samples[1].push(burst(&mut || unsafe {
            let args = Args::new().x(raw(Role::X)).scale(raw(Role::Scale)).y(raw(Role::Y));
            Ok(prepared.launch_raw(stream.cu_stream(), args)?)
        })?);
        samples[2].push(burst(&mut || Ok(prepared.launch(stream, Args::new().x(&x).scale(&scale).y(&mut y))?))?);
    }
    stream.synchronize()?;
    let [bare, raw, safe] = samples.map(median);
    let over = |time: f64| (time / bare - 1.0) * 100.0;
    println!(
        "launch: bare {bare:.2} us, raw {raw:.2} us ({:+.1}%), safe {safe:.2} us ({:+.1}%)",
        over(raw),
        over(safe)
    );
    Ok(())
}
