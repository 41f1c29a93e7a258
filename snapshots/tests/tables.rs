//! One line for each kernel, and the plans of real models.

use std::collections::BTreeMap;

use mvn_codegen::Variant;
use mvn_codegen::ptx::{Op, Space, Verified};
use mvn_snapshots::{Case, features, models, planned, specimens};

fn assert_table(name: &str, table: &str) {
    insta::with_settings!({ snapshot_path => "../tables", prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, table);
    });
}

/// Fixed widths keep a diff to the lines that changed.
fn line([name, instructions, loads, stores, barriers, shared, version]: [&str; 7]) -> String {
    format!("{name:64} {instructions:>6}  {loads:24} {stores:20} {barriers:>8} {shared:>7} {version:>7}\n")
}

fn header() -> String {
    line(["kernel", "instr", "loads x bytes", "stores x bytes", "barriers", "shared", "version"])
}

fn summary(name: &str, kernel: &Verified) -> String {
    let (mut loads, mut stores) = (BTreeMap::new(), BTreeMap::new());
    let (mut instructions, mut barriers) = (0, 0);
    for inst in &kernel.body {
        match &inst.op {
            Op::Section(_) | Op::Label(_) => continue,
            Op::Load { space: Space::Global, unit, dst, .. } => {
                *loads.entry(unit.bytes() as usize * dst.len()).or_insert(0) += 1;
            }
            Op::Store { space: Space::Global, unit, src, .. } => {
                *stores.entry(unit.bytes() as usize * src.len()).or_insert(0) += 1;
            }
            Op::Barrier | Op::BarrierAny { .. } | Op::ClusterWait => barriers += 1,
            _ => {}
        }
        instructions += 1;
    }
    let [loads, stores] = [loads, stores].map(|widths| {
        widths.iter().rev().map(|(bytes, count)| format!("{count}x{bytes}")).collect::<Vec<_>>().join(" ")
    });
    let [instructions, barriers, shared] = [instructions, barriers, kernel.shared_bytes].map(|count| count.to_string());
    let version = format!("{}.{}", kernel.isa().version / 10, kernel.isa().version % 10);
    line([name, &instructions, &loads, &stores, &barriers, &shared, &version])
}

#[test]
fn each_feature_on_each_specimen() {
    let mut table = header();
    for mut sample in specimens() {
        let plain = sample.case.clone();
        let featured = features().into_iter().map(|feature| feature.apply(plain.clone()));
        for case in [plain.clone()].into_iter().chain(featured) {
            sample.case = case;
            let kernels = if sample.case.is_valid() { sample.kernels() } else { Vec::new() };
            table.extend(kernels.iter().map(|kernel| summary(&sample.case.name, kernel)));
        }
        table.push('\n');
    }
    assert_table("features", &table);
}

#[test]
fn the_planned_variants() {
    for sm in [75, 90] {
        let mut table = header();
        for (case, plan) in planned().iter().filter_map(|case| Some((case, case.plan(sm)?))) {
            table += &format!("\n{}\n", case.name);
            let kernels = plan.variants().iter().map(Variant::generate);
            table.extend(kernels.map(|kernel| summary(&format!("  {}", kernel.name), &kernel)));
        }
        assert_table(&format!("variants_sm{sm}"), &table);
    }
}

#[test]
fn the_plans_of_real_models() {
    let describe = |case: &Case| {
        let plan = case.plan(90).expect("an H100 runs every case");
        let kernels: Vec<_> = plan.variants().iter().map(Variant::generate).collect();
        format!("# {}\n{}\n", case.name, plan.describe(&case.problem(), &kernels))
    };
    assert_table("plans", &models().iter().map(describe).collect::<String>());
}
