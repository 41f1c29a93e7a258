//! Work goes to the context that the caller meant, with a plan that can run there.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use mvn_runtime::cudarc::driver::sys::CUcontext;
use mvn_runtime::cudarc::driver::{CudaContext, result};
use mvn_runtime::half::f16;
use mvn_runtime::{ANY, Args, DType, Error, Gpu, Layout, Norm, cuda, mvn_kernel};

use crate::calls::{clustered, cooperative, launch, rows};
use crate::harness::{Counts, Launched, green_context, with_green_contexts, with_stand_in};

mvn_kernel! {
    struct Clustered { norm: layer, dtype: f16, shape: [4, 65536] }
}

fn set_current(context: CUcontext) {
    // SAFETY: the stand-in's contexts are never freed.
    unsafe { result::ctx::set_current(context) }.unwrap();
}

fn current() -> CUcontext {
    result::ctx::get_current().unwrap().unwrap()
}

fn prepare((norm, layout): (Norm, Layout)) -> cuda::Prepared {
    norm.prepare(&cuda::open(0).unwrap(), &layout).unwrap()
}

fn launched(operation: (Norm, Layout)) -> Launched {
    // Dropping a context of cudarc's makes it current.
    let context = ManuallyDrop::new(cuda::open(0).unwrap());
    launch(&operation.0.prepare(&*context, &operation.1).unwrap(), null_mut()).unwrap();
    Launched::take()
}

#[test]
fn a_whole_gpu_takes_large_clusters_and_cooperative_launches_unless_told_not_to() {
    with_green_contexts(|| {
        assert_eq!(cuda::describe(&cuda::open(0).unwrap()), Ok(Gpu::H100));
        assert_eq!(launched(clustered()).largest_cluster, 16);
        assert!(launched(cooperative()).cooperative);
        for (norm, layout) in [clustered(), cooperative()] {
            let seen = launched((norm.portable(true), layout));
            assert!(seen.largest_cluster <= 8 && !seen.cooperative, "{seen:?}");
        }
    });
}

#[test]
fn the_driver_has_the_last_word_on_a_whole_gpu_too() {
    with_stand_in(&[("STAND_IN_CLUSTER", 14), ("STAND_IN_COOPERATIVE", 0)], || {
        assert_eq!(launched(clustered()).largest_cluster, 8);
        assert!(!launched(cooperative()).cooperative);
    });
}

#[test]
fn default_streams_stay_those_of_a_current_green_context() {
    with_green_contexts(|| {
        let (earlier, green) = (prepare(rows(64)), green_context(16, 8, None));
        set_current(green);
        for stream in [0, 1, 2] {
            launch(&earlier, stream as _).unwrap();
            assert_eq!((Launched::take().context, current()), (green, green));
        }
        for _compiled_then_cached in 0..2 {
            assert_eq!((launched(rows(128)).context, current()), (green, green));
        }
    });
}

#[test]
fn any_other_current_context_gives_way() {
    with_green_contexts(|| {
        let contexts = [0, 1].map(|ordinal| cuda::open(ordinal).unwrap());
        let (norm, layout) = rows(64);
        let (green, ordinary) = (green_context(16, 8, None), green_context(0, 0, None));
        for (gpu, other) in [(0, null_mut()), (0, contexts[1].cu_ctx()), (0, ordinary), (1, green)] {
            set_current(other);
            let prepared = norm.prepare(&contexts[gpu], &layout).unwrap();
            set_current(other);
            launch(&prepared, null_mut()).unwrap();
            assert_eq!(Launched::take().context, contexts[gpu].cu_ctx());
        }
    });
}

#[test]
fn a_stream_of_cudarc_names_its_context() {
    with_green_contexts(|| {
        let (context, prepared) = (cuda::open(0).unwrap(), prepare(rows(64)));
        let stream = context.default_stream();
        // SAFETY: the stand-in touches no memory, and the slices are never freed.
        let [x, mut y] = [1, 2].map(|place| unsafe {
            context.disable_event_tracking();
            ManuallyDrop::new(stream.upgrade_device_ptr::<f16>(place << 20, 256))
        });
        set_current(green_context(16, 8, None));
        prepared.launch(&stream, Args::new().x(&*x).y(&mut *y)).unwrap();
        assert_eq!(Launched::take().context, context.cu_ctx());
    });
}

/// They all have one address, as the driver's do when each is destroyed before the next is made.
#[test]
fn each_green_context_gets_plans_that_it_can_run() {
    with_green_contexts(|| {
        let (context, mut reused) = (cuda::open(0).unwrap(), None);
        for (multiprocessors, cluster) in [(132, 16), (120, 14), (120, 8), (40, 2), (8, 8)] {
            let green = *reused.insert(green_context(multiprocessors, cluster, reused));
            set_current(green);
            assert_eq!(cuda::describe(&context).unwrap().multiprocessors, multiprocessors);
            assert_eq!(launched(clustered()).context, green);
            assert_eq!(launched(cooperative()).cooperative, multiprocessors == 132);

            let [x, y] = [1, 2].map(|place| cuda::Raw::<f16>::new(place << 44, 4 << 16));
            let (args, workspace) = (ClusteredArgs { x, y, epsilon: 0.0 }, cuda::Raw::new(3 << 44, 1 << 30));
            // SAFETY: the stand-in touches no memory.
            unsafe { Clustered::load(&context).unwrap().launch_raw(null_mut(), args, Some(workspace)) }.unwrap();
            assert_eq!(Launched::take().context, green);
        }
    });
}

#[test]
fn tuning_refuses_what_it_cannot_time() {
    with_green_contexts(|| {
        let (context, (norm, layout)) = (cuda::open(0).unwrap(), clustered());
        let refuses = |norm: &Norm, layout: &Layout, reason| {
            let error = norm.prepare(&cuda::Tuning::new(&context), layout).unwrap_err();
            assert!(matches!(error, Error::Untunable { .. }) && error.to_string().contains(reason), "{error}");
        };
        refuses(&norm.clone().batch_invariant(true), &layout, "batch-invariant");
        for shape in [[ANY, 64], [4, ANY]] {
            refuses(&norm, &Layout::new(DType::F16, &shape), "leaves a size open");
        }
        set_current(green_context(16, 8, None));
        refuses(&norm, &layout, "green context");
    });
}

#[test]
fn green_contexts_of_cudarc_share_their_kernels() {
    with_green_contexts(|| {
        let (primary, (norm, layout)) = (cuda::open(0).unwrap(), clustered());
        let loaded_after_use = [(); 2].map(|()| {
            let green = green_context(120, 8, None);
            // SAFETY: the context is never dropped, so it is never destroyed.
            let context = ManuallyDrop::new(unsafe { CudaContext::from_raw_context(0, 0, green) }.unwrap());
            set_current(primary.cu_ctx());
            let prepared = norm.prepare(&*context, &layout).unwrap();
            set_current(primary.cu_ctx());
            launch(&prepared, null_mut()).unwrap();
            assert_eq!(Launched::take().context, green);
            Counts::now().loads - Counts::now().unloads
        });
        assert_eq!(loaded_after_use[0], loaded_after_use[1]);
    });
}

#[test]
fn a_plan_for_the_whole_gpu_is_refused_on_a_small_part_and_a_portable_one_is_not() {
    with_green_contexts(|| {
        for (norm, layout) in [clustered(), cooperative()] {
            let (whole, portable) = (prepare((norm.clone(), layout.clone())), prepare((norm.portable(true), layout)));
            let (green, before) = (green_context(16, 8, None), Counts::now());
            assert_eq!((launch(&whole, green.cast()), Counts::now()), (Err(Error::Partition), before));
            launch(&portable, green.cast()).unwrap();
            assert_eq!(Launched::take().context, green);
        }
    });
}
