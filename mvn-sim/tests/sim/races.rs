//! What orders two accesses, and what does not.

use mvn_codegen::ptx::{Kind, Op, Opcode::*, Space, Space::*, Special, Unit};
use mvn_sim::{FaultKind::*, Launch, Memory, run};

use crate::asm::{Asm, R, SEEDS};

/// Each thread writes its own word, reads its neighbour's and writes its own again, with `between` in the two gaps.
fn exchange(space: Space, between: [fn(&mut Asm); 2]) -> Asm {
    let mut k = Asm::new(64);
    let neighbour = k.thread;
    let neighbour = k.define(Kind::B32, |dst| Op::Shuffle { dst, src: neighbour, lane_mask: 1 });
    let (own, other) = (k.at(space, k.thread, 4, 0), k.at(space, neighbour, 4, 0));
    k.store(space, Unit::B32, &[k.thread], own);
    between[0](&mut k);
    let value = k.load_word(space, other);
    between[1](&mut k);
    k.store(space, Unit::B32, &[value], own);
    k.output(k.thread, value);
    k
}

fn barrier(k: &mut Asm) {
    k.emit(Op::Barrier);
}

fn voting_barrier(k: &mut Asm) {
    let src = k.thread_is(0);
    k.emit(Op::BarrierAny { dst: src, src });
}

fn shuffle(k: &mut Asm) {
    let src = k.thread;
    k.define(Kind::B32, |dst| Op::Shuffle { dst, src, lane_mask: 1 });
}

#[test]
fn barriers_order_lanes_and_shuffles_do_not() {
    for space in [Shared, Global] {
        exchange(space, [barrier, voting_barrier]).gives([1, 1], (0..64).map(|thread| thread ^ 1));
        exchange(space, [shuffle, barrier]).faults([1, 1], Race, &["read after a write", "in `ld.", "against `st."]);
        exchange(space, [barrier, shuffle]).faults([1, 1], Race, &["write after a read", "in `st.", "against `ld."]);
    }
}

#[test]
fn races_are_between_bytes() {
    let mut k = Asm::new(32);
    let own = k.at(Global, k.thread, 1, 0);
    k.store(Global, Unit::U8, &[k.thread], own);
    k.gives([1, 1], [0x0302_0100, 0x0706_0504]);
    let sixth = k.thread_is(6);
    k.store(Global, Unit::U16, &[k.thread], own);
    k.only_if(sixth);
    assert_eq!(
        k.run([1, 1], 0).unwrap_err().to_string(),
        "test: race: nothing orders this write after a write, at byte 6 of data
  in `@%t_p6 st.global.u16 [%t_rd4], %t_r0;` by thread 6 of block (0, 0)
  against `st.global.u8 [%t_rd4], %t_r0;` by thread 7 of block (0, 0)"
    );
}

#[test]
fn no_reader_can_overwrite_what_all_read_without_a_barrier() {
    for writer in [0, 1, 2, 63] {
        let mut k = Asm::new(64);
        let (word, writes) = (k.fixed(Global, 0), k.thread_is(writer));
        k.load_word(Global, word);
        barrier(&mut k);
        k.load_word(Global, word);
        k.load_word(Global, word);
        k.store(Global, Unit::B32, &[k.thread], word);
        k.only_if(writes);
        k.faults([1, 1], Race, &[&format!("%t_r0;` by thread {writer} ")]);
    }
}

#[test]
fn barriers_do_not_order_blocks() {
    for cluster in [1, 2, 4] {
        let mut k = Asm::new(32);
        k.kernel.cluster = cluster;
        let (word, block) = (k.fixed(Global, 0), k.special(Special::BlockY));
        k.load_word(Global, word);
        k.emit(Op::ClusterArrive);
        k.emit(Op::ClusterWait);
        barrier(&mut k);
        let sum = k.op(AddU32, &[R(block), R(k.thread)]);
        let writes = k.below(sum, 1);
        k.store(Global, Unit::B32, &[k.thread], word);
        k.only_if(writes);
        k.faults([1, 4], Race, &["%t_r0;` by thread 0 of block (0, 0)", "`ld.global"]);
    }
}

#[test]
fn launches_are_ordered() {
    let (mut k, mut memory) = (Asm::new(32), Memory::new());
    let data = memory.allocate("data", 256, 0);
    k.output(k.thread, k.thread);
    run(&Launch::new(&k.verified(), [1, 1], &[data]), &mut memory).unwrap();
    for seed in SEEDS {
        let shifted = [data + 4 * seed];
        run(&Launch { seed, ..Launch::new(&k.verified(), [1, 1], &shifted) }, &mut memory).unwrap();
    }
    assert_eq!(memory.traffic(data).stores[&4], 32 * (SEEDS.end + 1));
}
