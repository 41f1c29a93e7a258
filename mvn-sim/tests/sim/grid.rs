//! The barrier and the messages of a cooperative launch. Each of three blocks writes a word, and then copies its
//! neighbour's.

use mvn_codegen::ptx::Opcode::*;
use mvn_codegen::ptx::{Address, BLANK, Kind, Label, Op, Space, Special, Unit};
use mvn_sim::FaultKind;

use crate::asm::{Asm, Imm, R, SEEDS};

const GRID: [u32; 2] = [3, 1];

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    NoBarrierBefore,
    NoBarrierAfter,
    NoLoop,
    Counts(u64),
    Misses,
}

fn exchange(flaw: Option<Flaw>) -> Asm {
    exchanges(&[flaw])
}

/// In each round, a block copies the word that its neighbour wrote last.
fn exchanges(rounds: &[Option<Flaw>]) -> Asm {
    let mut k = Asm::new(64);
    let (block, works) = (k.special(Special::BlockX), k.thread_is(40));
    let (is_first, value) = (k.below(block, 1), k.op(AddU32, &[R(block), Imm(10)]));
    k.output(block, value);
    k.only_if(works);
    let before = k.op(SubU32, &[R(block), Imm(1)]);
    let neighbour = k.op(SelectB32, &[Imm(2), R(before), R(is_first)]);
    for (round, &flaw) in (0..).zip(rounds) {
        barrier(&mut k, round, flaw);
        let from = k.op(AddU32, &[R(neighbour), Imm(3 * u64::from(round))]);
        let (from, to) = (k.at(Space::Global, from, 4, 0), k.op(AddU32, &[R(block), Imm(3 + 3 * u64::from(round))]));
        let word = k.load_word(Space::Global, from);
        k.output(to, word);
        k.only_if(works);
    }
    k
}

fn barrier(k: &mut Asm, round: u32, flaw: Option<Flaw>) {
    let (block, leads, polling, past) =
        (k.special(Special::BlockX), k.thread_is(0), Label(2 * round), Label(2 * round + 1));
    let is_first = k.below(block, 1);
    if flaw != Some(Flaw::NoBarrierBefore) {
        k.emit(Op::Barrier);
    }

    k.emit(Op::Branch(past));
    k.only_unless(leads);
    let [high, low] = [Special::GridWorkspaceHigh, Special::GridWorkspaceLow].map(|half| {
        let half = k.special(half);
        k.op(U64FromU32, &[R(half)])
    });
    let high = k.op(MulU64, &[R(high), Imm(1 << 32)]);
    let address =
        Address { base: k.op(AddU64, &[R(high), R(low)]), offset: if flaw == Some(Flaw::Misses) { 0 } else { 4 } };
    let others = if let Some(Flaw::Counts(blocks)) = flaw { blocks - 1 } else { 2 };
    let amount = k.op(SelectB32, &[Imm((1 << 31) - others), Imm(1), R(is_first)]);
    k.define(Kind::B32, |dst| Op::AddRelease { dst, address, amount });
    k.emit(Op::Label(polling));
    let counter = k.define(Kind::B32, |dst| Op::LoadAcquire { dst, address });
    let is_clear = k.below(counter, 1 << 31);
    if flaw != Some(Flaw::NoLoop) {
        k.emit(Op::Branch(polling));
        if round.is_multiple_of(2) { k.only_if(is_clear) } else { k.only_unless(is_clear) }
    }
    k.emit(Op::Label(past));
    if flaw != Some(Flaw::NoBarrierAfter) {
        k.emit(Op::Barrier);
    }
}

#[test]
fn it_orders_all_blocks() {
    exchange(None).gives(GRID, [10, 11, 12, 12, 10, 11]);
}

#[test]
fn it_orders_only_what_the_arriving_and_waiting_threads_know() {
    for flaw in [Flaw::NoBarrierBefore, Flaw::NoBarrierAfter, Flaw::NoLoop] {
        exchange(Some(flaw)).faults(GRID, FaultKind::Race, &["nothing orders"]);
    }
}

#[test]
fn each_phase_orders_only_what_came_before_it() {
    exchanges(&[None; 3]).gives(GRID, [10, 11, 12, 12, 10, 11, 11, 12, 10, 10, 11, 12]);
    for flaw in [Flaw::NoBarrierBefore, Flaw::NoBarrierAfter] {
        exchanges(&[None, Some(flaw)]).faults(GRID, FaultKind::Race, &["nothing orders"]);
    }
}

#[test]
fn it_must_count_every_block() {
    exchange(Some(Flaw::Counts(4))).faults(GRID, FaultKind::Deadlock, &["3 arrivals"]);
    // It opens early unless the first block happens to arrive last.
    let opens_early = exchange(Some(Flaw::Counts(1)));
    assert!(
        SEEDS.filter_map(|seed| opens_early.run(GRID, seed).err()).any(|fault| fault.kind == FaultKind::MissedBarrier)
    );
}

#[test]
fn only_the_counter_is_atomic() {
    exchange(Some(Flaw::Misses)).faults(GRID, FaultKind::OutOfBounds, &["not the grid's counter"]);
}

#[derive(Clone, Copy, PartialEq)]
enum Slip {
    NoBarrier,
    NoLoop,
    NoPost,
    PlainStore,
    PlainLoad,
    ClearsAgain,
}

/// The words travel as messages, in places that lie past the results.
fn by_messages(slip: Option<Slip>) -> Asm {
    let mut k = Asm::new(32);
    let (block, works, polling) = (k.special(Special::BlockX), k.thread_is(0), Label(9));
    let (is_first, before) = (k.below(block, 1), k.op(SubU32, &[R(block), Imm(1)]));
    let neighbour = k.op(SelectB32, &[Imm(2), R(before), R(is_first)]);
    let [own, theirs] = [block, neighbour].map(|block| k.at(Space::Global, block, 16, 64));
    let [blank, value] = [k.op(MovB32, &[Imm(BLANK.into())]), k.op(AddU32, &[R(block), Imm(10)])];
    let store = |k: &mut Asm, word| {
        k.store(Space::Global, Unit::B32, &[word; 4], own);
        k.only_if(works);
    };
    store(&mut k, blank);
    barrier(&mut k, 0, (slip == Some(Slip::NoBarrier)).then_some(Flaw::NoBarrierAfter));
    match slip {
        Some(Slip::NoPost) => {}
        Some(Slip::PlainStore) => store(&mut k, value),
        _ => {
            k.emit(Op::Post { src: [value; 4], address: own });
            k.only_if(works);
        }
    }
    let dst = [(); 4].map(|()| k.register(Kind::B32));
    k.emit(Op::Label(polling));
    k.emit(match slip {
        Some(Slip::PlainLoad) => Op::Load { space: Space::Global, unit: Unit::B32, dst: dst.to_vec(), address: theirs },
        _ => Op::Poll { dst, address: theirs },
    });
    if !matches!(slip, Some(Slip::NoLoop | Slip::PlainLoad)) {
        let has_come = k.below(dst[0], BLANK.into());
        k.emit(Op::Branch(polling));
        k.only_unless(has_come);
    }
    k.output(block, dst[0]);
    k.only_if(works);
    if slip == Some(Slip::ClearsAgain) {
        store(&mut k, blank);
    }
    k
}

#[test]
fn a_message_needs_no_barrier_after_its_place_is_clear() {
    by_messages(None).gives(GRID, [12, 10, 11]);
}

#[test]
fn only_posts_and_polls_may_meet_with_no_order() {
    for slip in [Slip::NoBarrier, Slip::PlainStore, Slip::PlainLoad, Slip::ClearsAgain] {
        by_messages(Some(slip)).faults(GRID, FaultKind::Race, &["nothing orders"]);
    }
}

#[test]
fn a_message_must_be_posted_and_waited_for() {
    by_messages(Some(Slip::NoPost)).faults(GRID, FaultKind::Deadlock, &["no block posts"]);
    assert!(
        SEEDS.into_iter().all(|seed| by_messages(Some(Slip::NoLoop)).run(GRID, seed).unwrap()[..3].contains(&BLANK))
    );
}
