//! Whole kernels.

use mvn_codegen::ptx::print_module;
use mvn_runtime::{Args, Simulator};
use mvn_snapshots::{Sample, gallery, specimens};

#[test]
fn the_text_is_as_reviewed() {
    // With a thread each, one difference does not hide the rest.
    std::thread::scope(|scope| {
        for sample in gallery() {
            scope.spawn(move || {
                insta::with_settings!({ snapshot_path => "../kernels", prepend_module_to_snapshot => false, omit_expression => true }, {
                    insta::assert_snapshot!(sample.case.name.as_str(), print_module(sample.sm, &sample.kernels()));
                });
            });
        }
    });
}

/// No planner vouches for these schedules.
#[test]
fn every_sample_runs_without_a_fault() {
    for sample in gallery().into_iter().chain(specimens()) {
        let names: Vec<_> = sample.kernels().iter().map(|kernel| kernel.name.clone()).collect();
        assert_eq!(simulate(&sample), Ok(names), "{}", sample.case.name);
    }
}

fn simulate(sample: &Sample) -> Result<Vec<String>, mvn_runtime::Error> {
    #[derive(Clone)]
    #[repr(align(16))]
    struct Aligned([u8; 1 << 16]);

    let problem = sample.case.problem();
    let mut args = problem.formula.as_ref().map_or_else(Args::new, Args::of);
    if problem.open_len {
        args = args.len(100);
    }
    args = problem.spec.scalars().fold(args, |args, scalar| args.scalar(problem.name(scalar), 0.5));
    let mut buffers: Vec<_> = problem.spec.tensors().map(|tensor| (tensor, Aligned([0x3c; 1 << 16]))).collect();
    for (tensor, Aligned(bytes)) in &mut buffers {
        args = args.output_bytes_of(problem.name(*tensor), problem.spec.dtype(*tensor), bytes);
    }
    Ok(Simulator::default().with_plan(problem, sample.plan()).run(args)?.kernels().to_vec())
}
