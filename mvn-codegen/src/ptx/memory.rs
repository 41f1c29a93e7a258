//! Pointers, and what can be done through them.

use std::ops::Add;

use super::index::ToIndex;
use super::value::{Scalar, Val};
use super::{Address, Builder, F64, Index, Kind, Op, Opcode, Pred, Reg, Source, Space, Special, Unit, Word};

/// A byte address. Adding an [`Index`] moves it by that many bytes.
#[derive(Clone, Copy)]
pub(crate) struct Pointer<'k> {
    k: &'k Builder,
    space: Space,
    address: Address,
}

impl Builder {
    fn pointer(&self, space: Space, base: Reg) -> Pointer<'_> {
        Pointer { k: self, space, address: Address { base, offset: 0 } }
    }

    pub fn pointer_param(&self, param: usize) -> Pointer<'_> {
        self.pointer(Space::Global, self.param(param))
    }

    /// New shared memory, aligned to 16 bytes.
    pub fn shared(&self, bytes: u64) -> Pointer<'_> {
        self.pointer(Space::Shared, self.special(Special::SharedBase)) + u64::from(self.reserve_shared(bytes as u32))
    }
}

impl<'k, R: ToIndex<'k>> Add<R> for Pointer<'k> {
    type Output = Self;

    fn add(self, bytes: R) -> Self {
        let bytes = bytes.to_index(self.k);
        let (term, addend) = bytes.parts();
        let (term, offset) = match i32::try_from(addend).ok().and_then(|addend| self.address.offset.checked_add(addend))
        {
            Some(offset) => (term, offset),
            None => (bytes, self.address.offset),
        };
        self.moved([Opcode::AddU32, Opcode::AddU64], term, offset)
    }
}

impl<'k> Pointer<'k> {
    fn moved(self, opcodes: [Opcode; 2], bytes: Index<'k>, offset: i32) -> Self {
        let wide = self.space == Space::Global;
        let base = match bytes.constant() {
            Some(0) => self.address.base,
            _ => self.k.compute(opcodes[usize::from(wide)], &[Source::Reg(self.address.base), bytes.source(wide)]),
        };
        Self { address: Address { base, offset }, ..self }
    }

    /// Equal for two pointers that were derived alike.
    pub fn address(self) -> Address {
        self.address
    }

    /// How far a global pointer lies past a multiple of `alignment`, a power of two.
    pub fn misalignment(self, alignment: u64) -> Index<'k> {
        (self.k.bounded(self.address.base, true, u64::MAX) + self.address.offset as u64) % alignment
    }

    pub fn back(self, bytes: Index<'k>) -> Self {
        self.moved([Opcode::SubU32, Opcode::SubU64], bytes, self.address.offset)
    }

    fn read<T: Scalar>(self, unit: Unit, count: u64, live: Pred<'k>) -> Vec<Val<'k, T>> {
        let dst: Vec<Reg> = (0..count).map(|_| self.k.register(T::KIND)).collect();
        if live.constant() != Some(true) {
            dst.iter().for_each(|&reg| self.k.assign(reg, Source::Imm(0)));
        }
        let values = dst.iter().map(|&reg| self.k.value(reg)).collect();
        self.k.emit_if(live, Op::Load { space: self.space, unit, dst, address: self.address });
        values
    }

    fn write<T: Scalar>(self, unit: Unit, values: &[Val<'k, T>], live: Pred<'k>) {
        let src = values.iter().map(|value| value.reg()).collect();
        self.k.emit_if(live, Op::Store { space: self.space, unit, src, address: self.address });
    }

    /// Reads a power of two of bytes in the widest accesses. Threads that are not `live` get zeros.
    pub fn load(self, bytes: u64, live: Pred<'k>) -> Vec<Word<'k>> {
        let access = |start| (self + start).read(unit_for(bytes), bytes.min(16).div_ceil(4), live);
        (0..bytes).step_by(16).flat_map(access).collect()
    }

    /// Writes the first `bytes` of `words` in the widest accesses.
    pub fn store(self, bytes: u64, words: &[Word<'k>], live: Pred<'k>) {
        for (start, access) in (0..bytes).step_by(16).zip(words.chunks(4)) {
            (self + start).write(unit_for(bytes), access, live);
        }
    }

    pub fn load_f64(self, live: Pred<'k>) -> F64<'k> {
        self.read(Unit::B64, 1, live)[0]
    }

    pub fn store_f64(self, value: F64<'k>, live: Pred<'k>) {
        self.write(Unit::B64, &[value], live);
    }

    pub fn prefetch(self, live: Pred<'k>) {
        self.k.emit_if(live, Op::Prefetch { address: self.address });
    }

    /// Writes 16 bytes at this place in the cluster's block `rank`, and counts them on its `mbarrier`.
    pub fn send(self, rank: Index<'k>, words: [Word<'k>; 4], mbarrier: Self, live: Pred<'k>) {
        let rank = rank.word().reg();
        let [address, mbarrier] = [self, mbarrier].map(|local| {
            let base = self.k.define(Kind::B32, |dst| Op::MapToBlock { dst, address: local.address.base, rank });
            Address { base, ..local.address }
        });
        self.k.emit_if(live, Op::StoreAsync { src: words.map(Word::reg), address, mbarrier });
    }

    /// Makes this mbarrier's one arrival, and has it wait for so many `bytes`.
    pub fn expect_bytes(self, bytes: Index<'k>, live: Pred<'k>) {
        self.k.emit_if(live, Op::MbarrierExpect { mbarrier: self.address, bytes: bytes.word().reg() });
    }

    /// Waits for the first phase of the mbarrier here.
    pub fn await_mbarrier(self) {
        self.k.repeat(|exit| {
            exit.when(
                self.k.value(self.k.define(Kind::Pred, |dst| Op::MbarrierTryWait { dst, mbarrier: self.address })),
            );
        });
    }
}

fn unit_for(bytes: u64) -> Unit {
    match bytes {
        1 => Unit::U8,
        2 => Unit::U16,
        _ => Unit::B32,
    }
}
