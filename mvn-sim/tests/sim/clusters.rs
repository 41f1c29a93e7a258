//! The exchange between the blocks of a cluster, and each way to break it.

use mvn_codegen::ptx::{Address, Kind, Label, Op, Opcode::*, Space::*, Special};
use mvn_sim::FaultKind::{self, *};

use crate::asm::{Asm, Imm, R, SEEDS};

const GRID: [u32; 2] = [1, 4];

/// In clusters of two, each block sends its y + 1 to both, and every thread outputs the sum of what came.
fn exchange(expected_bytes: u32, senders: u64) -> Asm {
    let mut k = Asm::new(64);
    k.kernel.cluster = 2;
    let (mbarrier, first) = (k.fixed(Shared, 0), k.thread_is(0));
    let bytes = k.op(AddU32, &[Imm(expected_bytes.into()), Imm(0)]);
    for op in [Op::MbarrierInit { mbarrier }, Op::MbarrierExpect { mbarrier, bytes }, Op::MbarrierPublish] {
        k.emit(op);
        k.only_if(first);
    }
    k.emit(Op::ClusterArrive);
    k.emit(Op::ClusterWait);

    let y = k.special(Special::BlockY);
    let (rank, value) = (k.op(AndB32, &[R(y), Imm(1)]), k.op(AddU32, &[R(y), Imm(1)]));
    let (slot, sends, to) = (k.at(Shared, rank, 16, 16), k.below(k.thread, senders), k.thread);
    let [address, remote] = [slot, mbarrier].map(|local| Address {
        base: k.define(Kind::B32, |dst| Op::MapToBlock { dst, address: local.base, rank: to }),
        ..local
    });
    k.emit(Op::StoreAsync { src: [value; 4], address, mbarrier: remote });
    k.only_if(sends);

    let done = k.thread_is(64);
    k.emit(Op::Label(Label(0)));
    k.emit(Op::MbarrierTryWait { dst: done, mbarrier });
    k.emit(Op::Branch(Label(0)));
    k.only_unless(done);

    let [a, b] = [16, 44].map(|offset| k.load_word(Shared, k.fixed(Shared, offset)));
    let sum = k.op(AddU32, &[R(a), R(b)]);
    k.data = k.at(Global, y, 256, 0).base;
    k.output(k.thread, sum);
    k
}

fn position(k: &Asm, text: &str) -> usize {
    (0..k.kernel.body.len()).find(|&position| k.kernel.line(position).contains(text)).unwrap()
}

fn without(text: &str) -> Asm {
    let mut k = exchange(32, 2);
    let position = position(&k, text);
    k.kernel.body.remove(position);
    k
}

#[track_caller]
fn faults_with_one_of(k: &Asm, kinds: &[FaultKind]) {
    for seed in SEEDS {
        let fault = k.run(GRID, seed).unwrap_err();
        assert!(kinds.contains(&fault.kind), "{fault}");
    }
}

#[test]
fn blocks_exchange_values() {
    exchange(32, 2).gives(GRID, [[3; 128], [7; 128]].concat());
}

#[test]
fn every_instruction_of_the_exchange_is_needed() {
    without("mbarrier.init").faults(GRID, ClusterProtocol, &["no mbarrier", "expect_tx", "thread 0 "]);
    without("expect_tx").faults(GRID, Deadlock, &["received 32 bytes but no arrival", "`mbarrier.try_wait"]);
    without("fence").faults(GRID, ClusterProtocol, &["after the mbarrier's init", "mbarrier.init.shared"]);
    without("cluster.arrive").faults(GRID, Deadlock, &["without having arrived", "`barrier.cluster.wait"]);
    without("cluster.wait").faults(GRID, ClusterProtocol, &["mbarrier"]);
    without("st.async").faults(GRID, Deadlock, &["received 0 bytes and expects 32"]);
    without("try_wait").faults(GRID, Runaway, &["$L0"]);
    faults_with_one_of(&without("bra"), &[Race, UnwrittenMemory]);
}

#[test]
fn the_bytes_must_be_those_expected() {
    exchange(48, 2).faults(GRID, Deadlock, &["received 32 bytes and expects 48"]);
    exchange(32, 3).faults(GRID, OutOfBounds, &["no rank 2", "st.async", "thread 2 "]);
    faults_with_one_of(&exchange(16, 2), &[ClusterProtocol, UnwrittenMemory]);
    exchange(24, 2).faults(GRID, ClusterProtocol, &["received 32 bytes and expects 24"]);
}

#[test]
fn a_barrier_passes_on_what_one_warp_has_seen() {
    let mut k = exchange(32, 2);
    // The second warp skips the wait.
    let (waits, top) = (k.below(k.thread, 32), position(&k, "$L0:"));
    k.emit(Op::Branch(Label(1)));
    k.only_unless(waits);
    k.kernel.body[top..].rotate_right(2);
    let load = position(&k, "ld.shared");
    k.emit(Op::Label(Label(1)));
    k.kernel.body[load..].rotate_right(1);
    faults_with_one_of(&k, &[Race, UnwrittenMemory]);
    k.emit(Op::Barrier);
    k.kernel.body[load + 1..].rotate_right(1);
    k.gives(GRID, [[3; 128], [7; 128]].concat());
}

#[test]
fn a_block_must_outlive_the_stores_to_it() {
    let mut k = exchange(32, 2);
    let top = position(&k, "$L0:");
    k.kernel.body.truncate(top);
    k.faults(GRID, ClusterProtocol, &["exit", "st.async"]);
}

#[test]
fn every_warp_must_arrive_once() {
    let mut k = Asm::new(64);
    k.kernel.cluster = 2;
    let stays = k.below(k.thread, 32);
    k.emit(Op::Return);
    k.only_unless(stays);
    k.emit(Op::ClusterArrive);
    k.emit(Op::ClusterWait);
    k.faults(GRID, Deadlock, &["only 2 of 4 warps arrive", "`barrier.cluster.wait.aligned;` by thread 0 "]);
    k.kernel.body.last_mut().unwrap().op = Op::ClusterArrive;
    k.faults(GRID, ClusterProtocol, &["arrives again"]);
}

#[test]
fn plain_accesses_keep_off_an_mbarrier() {
    let mut k = exchange(32, 2);
    k.load_word(Shared, k.fixed(Shared, 4));
    k.faults(GRID, Race, &["the use of an mbarrier", "byte 4 of shared memory"]);
}
