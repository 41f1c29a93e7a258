//! How the blocks of a cooperative launch, which are resident at once, hear from each other: a barrier in two halves,
//! and messages that need no fence.

use super::{Address, BLANK, Builder, Kind, Op, Opcode, Pointer, Pred, Source, Special, Word};

/// Where the counter lies in the driver's workspace for the grid.
const COUNTER_OFFSET: i32 = 4;

/// The arrivals of one barrier add up to this, so the last flips the counter's top bit and leaves the rest 0.
const PHASE: u32 = 1 << 31;

/// The counter as the block found it when it arrived. Only its first thread knows that.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'k>(Word<'k>);

impl Builder {
    /// If the `condition` holds, the block's first thread arrives at the grid's barrier, and goes on.
    pub fn arrive<'k>(&'k self, condition: Pred<'k>) -> Arrival<'k> {
        let special = |special| self.special_index(special, i32::MAX as u64);
        let counter = self.constant(0).variable();
        self.when(self.is_first_thread() & condition, || {
            let others = (special(Special::BlocksX) * special(Special::BlocksY) - 1).word();
            let is_first = special(Special::BlockX).is_zero() & special(Special::BlockY).is_zero();
            let amount = is_first.select(self.constant(PHASE).binary::<u32>(Opcode::SubU32, others), 1).reg();
            self.emit(Op::AddRelease { dst: counter.reg(), address: self.grid_counter(), amount });
        });
        Arrival(counter)
    }

    /// The block's first thread waits until all blocks have arrived. It then sees what they did before that.
    pub fn await_grid<'k>(&'k self, Arrival(before): Arrival<'k>) {
        self.when(self.is_first_thread(), || {
            let phase = |counter: Word<'k>| counter.binary::<u32>(Opcode::AndB32, PHASE);
            let (address, before) = (self.grid_counter(), phase(before));
            self.repeat(|exit| {
                let now = phase(self.value(self.define(Kind::B32, |dst| Op::LoadAcquire { dst, address })));
                exit.when(now.binary::<u32>(Opcode::SubU32, before).is_not_below(1));
            });
        });
    }

    /// Waits for a message at each of the `places` that is live, and gives their words. The others are zeros. The
    /// whole warp must take part.
    pub fn receive<'k>(&'k self, places: &[(Pointer<'k>, Pred<'k>)]) -> Vec<[Word<'k>; 4]> {
        let blank = |live: Pred<'k>| [(); 4].map(|()| live.select(self.constant(BLANK), 0).variable());
        let messages: Vec<_> = places.iter().map(|&(_, live)| blank(live)).collect();
        // The words of a message need not arrive together.
        let is_missing = |words: &[Word<'k>]| {
            words[1..].iter().fold(words[0], |most, &word| most.binary(Opcode::MaxU32, word)).is_not_below(BLANK)
        };
        self.repeat(|exit| {
            // Asking only for those that are missing leaves L2 to the blocks that are late.
            for (&(place, _), words) in places.iter().zip(&messages) {
                self.emit_if(is_missing(words), Op::Poll { dst: words.map(Word::reg), address: place.address() });
            }
            exit.unless(is_missing(messages.as_flattened()).in_any_lane());
        });
        messages.into_iter().map(|words| words.map(|word| word.unary(Opcode::MovB32))).collect()
    }

    fn is_first_thread(&self) -> Pred<'_> {
        self.special_index(Special::Thread, i32::MAX as u64).is_zero()
    }

    fn grid_counter(&self) -> Address {
        let [high, low] = [Special::GridWorkspaceHigh, Special::GridWorkspaceLow]
            .map(|half| Source::Reg(self.compute(Opcode::U64FromU32, &[Source::Reg(self.special(half))])));
        let high = Source::Reg(self.compute(Opcode::MulU64, &[high, Source::Imm(1 << 32)]));
        Address { base: self.compute(Opcode::AddU64, &[high, low]), offset: COUNTER_OFFSET }
    }
}

impl<'k> Pointer<'k> {
    /// Makes these 16 bytes a place for a message. The grid's barrier must pass before anyone looks at it.
    pub fn clear(self, live: Pred<'k>) {
        self.store(16, &[live.k.constant(BLANK); 4], live);
    }

    /// Leaves a message of four floats. PTX does not say which NaN a sum is, so a blank one becomes another.
    pub fn post(self, words: [Word<'k>; 4], live: Pred<'k>) {
        let src = words.map(|word| word.binary::<u32>(Opcode::MinU32, BLANK - 1).reg());
        live.k.emit_if(live, Op::Post { src, address: self.address() });
    }
}
