//! Instructions, and the registers and constants that they read.

use super::Opcode;

/// What a register holds. Floats live in untyped registers, so kinds of one size are interchangeable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Kind {
    Pred,
    B16,
    B32,
    F32,
    B64,
    F64,
}

impl Kind {
    /// The register's size.
    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::B16 => 16,
            Self::B32 | Self::F32 => 32,
            Self::B64 | Self::F64 => 64,
        }
    }
}

/// A position in [`Kernel::registers`](super::Kernel::registers).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reg(pub u32);

/// A branch target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub u32);

/// An instruction's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// A register's value.
    Reg(Reg),
    /// A constant's bits, zero-extended.
    Imm(u64),
}

/// A 32-bit value that the launch provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Special {
    /// `%tid.x`
    Thread,
    /// `%ctaid.x`
    BlockX,
    /// `%ctaid.y`
    BlockY,
    /// `%nctaid.x`
    BlocksX,
    /// `%nctaid.y`
    BlocksY,
    /// The address of the block's shared memory.
    SharedBase,
    /// `%envreg1`: the upper half of the address of the memory that the driver gives a cooperative launch.
    GridWorkspaceHigh,
    /// `%envreg2`: the lower half.
    GridWorkspaceLow,
}

/// A state space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// Device memory, by 64-bit address.
    Global,
    /// The block's shared memory, by 32-bit address.
    Shared,
}

/// What one register of an access moves. The two small units are zero-extended into 32-bit registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unit {
    U8,
    U16,
    B32,
    B64,
}

impl Unit {
    /// The unit's size.
    pub fn bytes(self) -> u32 {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::B32 => 4,
            Self::B64 => 8,
        }
    }
}

/// `[base+offset]`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Address {
    pub base: Reg,
    pub offset: i32,
}

/// `@predicate` or `@!predicate`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Guard {
    pub predicate: Reg,
    pub negated: bool,
}

/// One line of a kernel's body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Inst {
    pub guard: Option<Guard>,
    pub op: Op,
}

/// What an instruction does. Warp-wide operations always name all 32 lanes, and block-wide ones use barrier 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op {
    /// A comment that starts a section.
    Section(&'static str),
    /// A branch target.
    Label(Label),
    /// `bra`
    Branch(Label),
    /// `ret`
    Return,
    /// A pure instruction. Sources past its signature's length are ignored.
    Compute { opcode: Opcode, dst: Reg, src: [Source; 3] },
    /// `mov.b32 dst, {low, high}`
    Join { dst: Reg, low: Reg, high: Reg },
    /// `mov.b32 {low, high}, src`
    Split { low: Reg, high: Reg, src: Reg },
    /// `mov.u32` from a special register or symbol.
    ReadSpecial { dst: Reg, special: Special },
    /// `ld.param`, by position.
    ReadParam { dst: Reg, param: usize },
    /// `ld` of one, two or four units, aligned to their whole size.
    Load { space: Space, unit: Unit, dst: Vec<Reg>, address: Address },
    /// `st`, likewise.
    Store { space: Space, unit: Unit, src: Vec<Reg>, address: Address },
    /// `prefetch.global.L2`: a hint that reads no value, so it needs no ordering.
    Prefetch { address: Address },
    /// `shfl.sync.bfly.b32`: the value of lane `own ^ lane_mask`.
    Shuffle { dst: Reg, src: Reg, lane_mask: u32 },
    /// `vote.sync.any.pred`
    WarpAny { dst: Reg, src: Reg },
    /// `bar.sync`
    Barrier,
    /// `bar.red.or.pred`: a barrier that also tells whether any thread's `src` is true.
    BarrierAny { dst: Reg, src: Reg },
    /// `barrier.cluster.arrive.relaxed.aligned`: orders no memory but what [`Op::MbarrierPublish`] released.
    ClusterArrive,
    /// `barrier.cluster.wait.aligned`
    ClusterWait,
    /// `mapa.shared::cluster.u32`: a shared address as it lies in the cluster's block `rank`.
    MapToBlock { dst: Reg, address: Reg, rank: Reg },
    /// `mbarrier.init`, for one arrival.
    MbarrierInit { mbarrier: Address },
    /// `fence.mbarrier_init.release.cluster`
    MbarrierPublish,
    /// `mbarrier.arrive.expect_tx`: arrives, and makes the phase wait for this many bytes.
    MbarrierExpect { mbarrier: Address, bytes: Reg },
    /// `mbarrier.try_wait.parity.acquire.cluster` on the first phase. It may give false, so it stands in a loop.
    MbarrierTryWait { dst: Reg, mbarrier: Address },
    /// `st.async` of 16 bytes to a block of the cluster, which then count towards an mbarrier of that block.
    StoreAsync { src: [Reg; 4], address: Address, mbarrier: Address },
    /// `atom.add.release.gpu.global.u32`, which gives the value before.
    AddRelease { dst: Reg, address: Address, amount: Reg },
    /// `ld.acquire.gpu.global.u32`
    LoadAcquire { dst: Reg, address: Address },
    /// `st.relaxed.gpu.global.v4.b32`: a store that other blocks may [poll](Op::Poll) meanwhile. It orders nothing.
    Post { src: [Reg; 4], address: Address },
    /// `ld.relaxed.gpu.global.v4.b32`. It may give words that are still [blank](super::BLANK), so it stands in a loop.
    Poll { dst: [Reg; 4], address: Address },
    /// `griddepcontrol.wait`: until here, the launch before this one may still be running.
    AwaitPriorGrid,
    /// `griddepcontrol.launch_dependents`
    LaunchDependents,
}

impl Op {
    /// Visits each register that is written.
    pub fn for_each_def(&self, mut visit: impl FnMut(Reg)) {
        match self {
            Self::Compute { dst, .. }
            | Self::Join { dst, .. }
            | Self::ReadSpecial { dst, .. }
            | Self::ReadParam { dst, .. }
            | Self::Shuffle { dst, .. }
            | Self::WarpAny { dst, .. }
            | Self::BarrierAny { dst, .. }
            | Self::MapToBlock { dst, .. }
            | Self::AddRelease { dst, .. }
            | Self::LoadAcquire { dst, .. }
            | Self::MbarrierTryWait { dst, .. } => visit(*dst),
            Self::Split { low, high, .. } => [*low, *high].into_iter().for_each(visit),
            Self::Load { dst, .. } => dst.iter().copied().for_each(visit),
            Self::Poll { dst, .. } => dst.iter().copied().for_each(visit),
            _ => {}
        }
    }

    /// Whether the instruction matters even if nothing reads its result.
    pub(super) fn has_effect(&self) -> bool {
        let mut defines = false;
        self.for_each_def(|_| defines = true);
        !defines || matches!(self, Self::BarrierAny { .. } | Self::AddRelease { .. })
    }
}

impl Inst {
    /// Visits each register that is read, the guard included.
    pub fn for_each_use(&self, mut visit: impl FnMut(Reg)) {
        self.guard.iter().for_each(|guard| visit(guard.predicate));
        match &self.op {
            Op::Compute { src, .. } => src.iter().for_each(|source| {
                if let Source::Reg(reg) = source {
                    visit(*reg);
                }
            }),
            Op::Join { low, high, .. } => [*low, *high].into_iter().for_each(visit),
            Op::Split { src, .. } | Op::Shuffle { src, .. } | Op::WarpAny { src, .. } | Op::BarrierAny { src, .. } => {
                visit(*src);
            }
            Op::Load { address, .. }
            | Op::LoadAcquire { address, .. }
            | Op::Poll { address, .. }
            | Op::Prefetch { address } => visit(address.base),
            Op::AddRelease { address, amount, .. } => [address.base, *amount].into_iter().for_each(visit),
            Op::Store { src, address, .. } => src.iter().copied().chain([address.base]).for_each(visit),
            Op::Post { src, address } => src.iter().copied().chain([address.base]).for_each(visit),
            Op::MapToBlock { address, rank, .. } => [*address, *rank].into_iter().for_each(visit),
            Op::MbarrierExpect { mbarrier, bytes } => [mbarrier.base, *bytes].into_iter().for_each(visit),
            Op::MbarrierInit { mbarrier } | Op::MbarrierTryWait { mbarrier, .. } => visit(mbarrier.base),
            Op::StoreAsync { src, address, mbarrier } => {
                src.iter().copied().chain([address.base, mbarrier.base]).for_each(visit);
            }
            _ => {}
        }
    }
}
