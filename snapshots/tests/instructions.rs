//! Nothing is emitted without need, and nothing is defined without use.

use std::collections::{BTreeSet, HashSet};

use mvn_codegen::Variant;
use mvn_codegen::ptx::{Op, Opcode, Verified};
use mvn_snapshots::{Sample, features, gallery, planned, specimens};

fn params(kernels: &[Verified]) -> BTreeSet<&str> {
    kernels.iter().flat_map(|kernel| &kernel.params).map(|param| &*param.name).collect()
}

/// The instructions that start with `mnemonic`, guarded or not.
fn count(kernels: &[Verified], mnemonic: &str) -> usize {
    let lines = kernels.iter().flat_map(|kernel| (0..kernel.body.len()).map(|position| kernel.line(position)));
    let matches = |line: &String| line.split(' ').find(|word| !word.starts_with('@')).unwrap().starts_with(mnemonic);
    lines.filter(matches).count()
}

#[test]
fn a_feature_brings_its_own_parameters_and_instructions() {
    for (specimen, feature) in
        specimens().iter().flat_map(|specimen| features().into_iter().map(move |it| (specimen, it)))
    {
        let (mut off, mut on) = (specimen.clone(), specimen.clone());
        (off.case, on.case) = ((feature.off)(off.case), feature.apply(on.case));
        if !on.case.is_valid() {
            continue;
        }
        let (name, off, on) = (&on.case.name, off.kernels(), on.kernels());
        assert_eq!(&params(&on) ^ &params(&off), feature.params.iter().copied().collect(), "{name}");
        assert!(feature.params.iter().all(|param| !params(&off).contains(param)), "{name}");
        assert!(count(&off, feature.instruction) < count(&on, feature.instruction), "{name}: {}", feature.instruction);
    }
}

#[test]
fn a_kernel_with_no_feature_has_no_trace_of_one() {
    let plain = specimens().swap_remove(0).kernels();
    assert_eq!(params(&plain), BTreeSet::from(["x", "y", "epsilon"]));
    assert_eq!([count(&plain, "ld.global"), count(&plain, "st.global")], [1, 1]);
    assert_eq!(count(&plain, "cvt.rn.f16"), 4, "each pair of results is rounded once");
    for mnemonic in ["setp.nan", "ex2", "tanh", "rcp.approx", "cvt.rn.satfinite", "cvt.rni", "max.u32", "abs"] {
        assert_eq!(count(&plain, mnemonic), 0, "{mnemonic}");
    }
}

#[test]
fn every_opcode_is_emitted() {
    let plans: Vec<_> = planned().iter().flat_map(|case| [75, 90].map(|sm| case.plan(sm))).flatten().collect();
    let chosen = plans.iter().flat_map(|plan| plan.variants()).map(Variant::generate);
    let kernels: Vec<_> = gallery().iter().flat_map(Sample::kernels).chain(chosen).collect();
    let opcode = |op: &Op| if let Op::Compute { opcode, .. } = *op { Some(opcode) } else { None };
    let emitted: HashSet<_> =
        kernels.iter().flat_map(|kernel| &kernel.body).filter_map(|inst| opcode(&inst.op)).collect();
    let unused: Vec<_> = Opcode::ALL.iter().filter(|opcode| !emitted.contains(opcode)).collect();
    assert!(unused.is_empty(), "no kernel has {unused:?}; add one that does, or remove them");
}
