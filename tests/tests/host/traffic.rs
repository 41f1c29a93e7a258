//! How much is read and written, and in what widths. This is the test of speed that needs no GPU.

use mvn_runtime::DType::{BF16, F16, F32};
use mvn_runtime::Role;
use mvn_tests::{Bend, Buffers, Case, Simulated, Verdict, each, specimen};

/// All but `ends` elements of each set go in 16-byte accesses, `passes` times over.
fn moves(device: Simulated, case: &Case, role: Role, passes: u64, ends: usize) -> Verdict {
    let report = device.report(case, &mut Buffers::new(case)).map_err(|error| error.to_string())?;
    let (traffic, walk) = (report.traffic(role), &case.walks()[&role]);
    let (widths, total) = match role.is_output() {
        true => (&traffic.stores, traffic.bytes_stored()),
        false => (&traffic.loads, traffic.bytes_loaded()),
    };
    let bytes = |len: usize| passes * (walk.sets * len * walk.dtype.bytes()) as u64;
    let wide = 16 * widths.get(&16).unwrap_or(&0);
    let right = total == bytes(walk.len) && wide >= bytes(walk.len - ends);
    right.then_some(()).ok_or(format!("{role} moves {widths:?}, for {} bytes on sm_{}", bytes(walk.len), device.0.sm))
}

fn once(device: Simulated, case: &Case, ends: usize) -> Verdict {
    let roles = [Role::X, Role::Residual, Role::Y, Role::Sum, Role::Dy, Role::Dsum, Role::Dx];
    let mut streamed = roles.into_iter().filter(|role| case.call_tensors().contains_key(role));
    streamed.try_for_each(|role| moves(device, case, role, 1, ends))
}

/// As planned for few sets, and for many.
fn at_any_batch(cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    let both = |case: Case| [Case { bend: Bend::AsForBatch(1 << 20), ..case.clone() }.named("among many"), case];
    cases.into_iter().map(Case::affine).flat_map(both).collect()
}

#[test]
fn aligned_sets_are_read_once_in_16_byte_loads() {
    let cases = at_any_batch([
        Case::layer("short", F16, &[9, 64]),
        Case::layer("usual", BF16, &[3, 4096]),
        Case::layer("usual", F32, &[3, 768]),
        Case::layer("fused", BF16, &[3, 5120]).full(Role::Residual, F32).full(Role::Sum, F32),
        Case::layer("padded", F16, &[3, 1024]).padded(Role::X, 2048),
        Case::planar("planar", F16, &[2, 32, 8, 8], 4),
        Case::interleaved("interleaved", F16, &[2, 8, 8, 64], 8),
    ]);
    each(&cases, |case| once(Simulated::sm_75(), case, 0).and(once(Simulated::sm_90(), case, 0)));
}

#[test]
fn going_backward_x_and_dy_are_read_once_in_16_byte_loads() {
    let cases = at_any_batch([
        Case::layer("short", F16, &[9, 64]),
        Case::layer("usual", BF16, &[3, 4096]),
        Case::layer("wide", BF16, &[3, 8192]),
        Case::layer("usual", F32, &[3, 768]),
        Case::layer("fused", BF16, &[3, 5120]).full(Role::Residual, BF16).full(Role::Dsum, BF16),
        Case::planar("planar", F16, &[2, 32, 16, 16], 4),
        Case::interleaved("interleaved", F16, &[2, 16, 16, 64], 8),
    ]);
    let mut cases: Vec<_> = cases.into_iter().map(Case::backward).collect();
    let on_chip = ["cluster rows", "stashed rows", "interleaved cluster", "wide rows in turns", "rows in inner turns"];
    cases.extend(specimen::backward(F16).into_iter().filter(|case| on_chip.contains(&case.name.as_str())));
    let has_clusters = |case: &Case| case.name.contains("cluster");
    each(&cases, |case| {
        once(Simulated::sm_90(), case, 0).and(if has_clusters(case) {
            Ok(())
        } else {
            once(Simulated::sm_75(), case, 0)
        })
    });
}

#[test]
fn odd_sets_are_read_once_and_their_bodies_in_16_byte_loads() {
    let cases = at_any_batch([
        Case::layer("odd", F16, &[9, 769]),
        Case::layer("odd", F32, &[5, 4099]),
        Case::planar("7 by 7", F16, &[2, 30, 7, 7], 2),
    ]);
    each(&cases, |case| once(Simulated::sm_75(), case, 32).and(once(Simulated::sm_90(), case, 32)));
}

/// x is read twice more than it would be otherwise, from L1: once for each half of a shifted vector.
#[test]
fn odd_batch_invariant_sets_have_their_bodies_in_16_byte_accesses() {
    let invariant = |case| Case { batch_invariant: true, ..case };
    let forward = [Case::layer("odd", F16, &[9, 769]), Case::layer("odd", F32, &[5, 4099])].map(invariant);
    each(&at_any_batch(forward.into_iter().flat_map(|case| [case.clone(), case.backward()])), |case| {
        let report = Simulated::sm_90().report(case, &mut Buffers::new(case)).unwrap();
        let (loads, sets) = (&report.traffic(Role::X).loads, case.shape()[0] as u64);
        let narrow: u64 = loads.range(..16).map(|(_, count)| count).sum();
        (narrow <= sets * 3 * 32).then_some(()).ok_or(format!("x moves {loads:?}"))?;
        moves(Simulated::sm_90(), case, if case.has(Role::Dx) { Role::Dx } else { Role::Y }, 1, 32)
    });
}

#[test]
fn long_sets_that_fit_on_chip_are_read_once() {
    let forced = ["cluster rows", "stashed rows", "interleaved cluster"].map(|name| specimen::named(name, F16));
    let planned = [Case::layer("long", BF16, &[1, 1 << 16]), Case::layer("long", F32, &[1, 1 << 15])];
    let planned = planned.map(|case| Case { bend: Bend::AsForBatch(1 << 20), ..case });
    each(&[&forced[..], &planned].concat(), |case| once(Simulated::sm_90(), case, 0));
}

#[test]
fn split_sets_are_read_twice_in_16_byte_loads() {
    let cases = ["split rows", "interleaved split", "folded split"].map(|name| specimen::named(name, F16));
    let device = Simulated::sm_90();
    each(&cases, |case| moves(device, case, Role::X, 2, 0).and(moves(device, case, Role::Y, 1, 0)));
}

/// An unaligned x is shifted out of the aligned vectors round it, which neighbouring threads share in L1.
#[test]
fn unaligned_sets_have_their_bodies_in_16_byte_accesses() {
    let moved = |x, y| Case::layer("unaligned", BF16, &[3, 1024]).shift(Role::X, x).shift(Role::Y, y);
    each(&at_any_batch([moved(3, 3), moved(1, 0), moved(0, 5)]), |case| {
        let report = Simulated::sm_90().report(case, &mut Buffers::new(case)).unwrap();
        let loads = &report.traffic(Role::X).loads;
        let narrow: u64 = loads.range(..16).map(|(_, count)| count).sum();
        (narrow <= 3 * 32).then_some(()).ok_or(format!("x moves {loads:?}"))?;
        moves(Simulated::sm_90(), case, Role::Y, 1, 32)
    });
}
