//! A barrier for all the blocks of a cooperative launch, which are resident at once.

use super::{Address, Builder, Kind, Op, Opcode, Pred, Source, Special, Word};

/// Where the counter lies in the driver's workspace for the grid.
const COUNTER_OFFSET: i32 = 4;

/// The arrivals of one barrier add up to this, so the last flips the counter's top bit and leaves the rest 0.
const PHASE: u32 = 1 << 31;

impl Builder {
    /// Orders every access of every block before it with every access after it.
    pub fn grid_barrier(&self) {
        self.emit(Op::Barrier);
        self.meet_grid(self.constant(true), 1);
        self.emit(Op::Barrier);
    }

    /// If the `condition` holds, the block's first thread arrives at this many `barriers`, and waits at each.
    pub fn meet_grid(&self, condition: Pred, barriers: usize) {
        let special = |special| self.special_index(special, i32::MAX as u64);
        self.when(special(Special::Thread).is_zero() & condition, || {
            let others = (special(Special::BlocksX) * special(Special::BlocksY) - 1).word();
            let is_first = special(Special::BlockX).is_zero() & special(Special::BlockY).is_zero();
            let amount = is_first.select(self.constant(PHASE).binary::<u32>(Opcode::SubU32, others), 1).reg();
            let address = self.grid_counter();
            let phase = |counter| self.value::<u32>(counter).binary::<u32>(Opcode::AndB32, PHASE);
            for _ in 0..barriers {
                let before = phase(self.define(Kind::B32, |dst| Op::AddRelease { dst, address, amount }));
                self.repeat(|exit| {
                    let now = phase(self.define(Kind::B32, |dst| Op::LoadAcquire { dst, address }));
                    let change: Word = now.binary(Opcode::SubU32, before);
                    exit.when(change.is_not_below(1));
                });
            }
        });
    }

    fn grid_counter(&self) -> Address {
        let [high, low] = [Special::GridWorkspaceHigh, Special::GridWorkspaceLow]
            .map(|half| Source::Reg(self.compute(Opcode::U64FromU32, &[Source::Reg(self.special(half))])));
        let high = Source::Reg(self.compute(Opcode::MulU64, &[high, Source::Imm(1 << 32)]));
        Address { base: self.compute(Opcode::AddU64, &[high, low]), offset: COUNTER_OFFSET }
    }
}
