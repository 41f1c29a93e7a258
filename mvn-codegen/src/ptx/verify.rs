//! Checks a kernel's form, and derives the lowest PTX version and target that can express it.
//!
//! What depends on the path taken (unwritten registers, races, bounds) is the simulator's to find.

use std::collections::HashSet;
use std::ops::Deref;

use super::{Inst, Kernel, Kind, Op, Reg, Source, Space, Unit, WARP};

/// A PTX version and a target, each as ten times its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    /// 78 is `.version 7.8`.
    pub version: u32,
    /// 90 is `sm_90`.
    pub sm: u32,
}

impl Isa {
    pub(super) const BASE: Self = Self { version: 63, sm: 75 };
    pub(super) const TANH: Self = Self { version: 70, sm: 75 };
    pub(super) const PAIRED_CONVERT: Self = Self { version: 70, sm: 80 };
    pub(super) const PASSES_NAN: Self = Self { version: 70, sm: 80 };
    pub(super) const FP8: Self = Self { version: 81, sm: 89 };
    const HOPPER: Self = Self { version: 78, sm: 90 };
    const CLUSTER_ORDERING: Self = Self { version: 80, sm: 90 };
    const ASYNC_STORE: Self = Self { version: 81, sm: 90 };

    /// The least that serves both.
    pub fn with(self, other: Self) -> Self {
        Self { version: self.version.max(other.version), sm: self.sm.max(other.sm) }
    }

    fn of(op: &Op) -> Self {
        match op {
            Op::Compute { opcode, .. } => opcode.isa(),
            Op::AwaitPriorGrid | Op::LaunchDependents | Op::ClusterWait | Op::MapToBlock { .. } => Self::HOPPER,
            Op::ClusterArrive
            | Op::MbarrierInit { .. }
            | Op::MbarrierPublish
            | Op::MbarrierExpect { .. }
            | Op::MbarrierTryWait { .. } => Self::CLUSTER_ORDERING,
            Op::StoreAsync { .. } => Self::ASYNC_STORE,
            _ => Self::BASE,
        }
    }
}

/// A malformed kernel, which is a fault in the generator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kernel}: {fault}, in `{line}`")]
pub struct VerifyError {
    kernel: String,
    fault: &'static str,
    line: String,
}

/// A kernel that passed [`Kernel::verify`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verified {
    kernel: Kernel,
    isa: Isa,
}

impl Verified {
    /// The lowest version and target that express the kernel.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

impl Deref for Verified {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        &self.kernel
    }
}

type Check = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Check {
    if holds { Ok(()) } else { Err(fault) }
}

impl Kernel {
    /// Checks the block's shape, the sizes of values, labels, and that each register is written above its first read.
    pub fn verify(self) -> Result<Verified, VerifyError> {
        let error = |fault, line| VerifyError { kernel: self.name.clone(), fault, line };
        if !self.threads.is_multiple_of(WARP) || !(WARP..=1024).contains(&self.threads) {
            return Err(error("a block is 1 to 32 whole warps", format!(".reqntid {}", self.threads)));
        }
        let label = |inst: &Inst| if let Op::Label(label) = inst.op { Some(label) } else { None };
        let labels: HashSet<_> = self.body.iter().filter_map(label).collect();
        let mut written = vec![false; self.registers.len()];
        let mut isa = if self.cluster > 1 { Isa::HOPPER } else { Isa::BASE };
        for (position, inst) in self.body.iter().enumerate() {
            let mut defined = true;
            inst.for_each_use(|reg| defined &= written[reg.0 as usize]);
            require(defined, "a register is read above its first write")
                .and(require(!matches!(inst.op, Op::Branch(to) if !labels.contains(&to)), "the label is not placed"))
                .and(self.check_sizes(inst))
                .map_err(|fault| error(fault, self.line(position)))?;
            inst.op.for_each_def(|reg| written[reg.0 as usize] = true);
            isa = isa.with(Isa::of(&inst.op));
        }
        Ok(Verified { kernel: self, isa })
    }

    fn holds(&self, registers: &[Reg], kind: Kind) -> Check {
        let fits = |reg: &Reg| self.registers[reg.0 as usize].kind.bits() == kind.bits();
        require(registers.iter().all(fits), "a register has the wrong size")
    }

    fn check_access(&self, space: Space, unit: Unit, data: &[Reg], base: Reg) -> Check {
        require(matches!(data.len(), 1 | 2 | 4), "an access has 1, 2 or 4 units")?;
        require(unit.bytes() * data.len() as u32 <= 16, "an access has at most 16 bytes")?;
        self.holds(data, if unit == Unit::B64 { Kind::B64 } else { Kind::B32 })?;
        self.holds(&[base], if space == Space::Global { Kind::B64 } else { Kind::B32 })
    }

    fn check_sizes(&self, inst: &Inst) -> Check {
        inst.guard.map_or(Ok(()), |guard| self.holds(&[guard.predicate], Kind::Pred))?;
        match inst.op {
            Op::Compute { opcode, dst, src } => {
                let (result, sources) = opcode.signature();
                self.holds(&[dst], result)?;
                src.into_iter().zip(sources).try_for_each(|(source, &kind)| match source {
                    Source::Reg(reg) => self.holds(&[reg], kind),
                    Source::Imm(bits) => {
                        require(kind.bits() == 64 || (kind.bits() == 32 && bits >> 32 == 0), "a constant does not fit")
                    }
                })
            }
            Op::Join { dst: word, low, high } | Op::Split { low, high, src: word } => {
                self.holds(&[word], Kind::B32).and(self.holds(&[low, high], Kind::B16))
            }
            Op::ReadSpecial { dst, .. } => self.holds(&[dst], Kind::B32),
            Op::ReadParam { dst, param } => self.holds(&[dst], self.params[param].kind),
            Op::Load { space, unit, dst: ref data, address } | Op::Store { space, unit, src: ref data, address } => {
                self.check_access(space, unit, data, address.base)
            }
            Op::Prefetch { address } => self.holds(&[address.base], Kind::B64),
            Op::AddRelease { dst, address, amount } => {
                self.holds(&[dst, amount], Kind::B32).and(self.holds(&[address.base], Kind::B64))
            }
            Op::LoadAcquire { dst, address } => {
                self.holds(&[dst], Kind::B32).and(self.holds(&[address.base], Kind::B64))
            }
            Op::Post { src: words, address } | Op::Poll { dst: words, address } => {
                self.holds(&words, Kind::B32).and(self.holds(&[address.base], Kind::B64))
            }
            Op::Shuffle { dst, src, lane_mask } => {
                require(lane_mask < WARP, "the lane is outside the warp").and(self.holds(&[dst, src], Kind::B32))
            }
            Op::WarpAny { dst, src } | Op::BarrierAny { dst, src } => self.holds(&[dst, src], Kind::Pred),
            Op::MapToBlock { dst, address, rank } => self.holds(&[dst, address, rank], Kind::B32),
            Op::MbarrierInit { mbarrier } => self.holds(&[mbarrier.base], Kind::B32),
            Op::MbarrierExpect { mbarrier, bytes } => self.holds(&[mbarrier.base, bytes], Kind::B32),
            Op::MbarrierTryWait { dst, mbarrier } => {
                self.holds(&[dst], Kind::Pred).and(self.holds(&[mbarrier.base], Kind::B32))
            }
            Op::StoreAsync { src, address, mbarrier } => {
                self.holds(&src, Kind::B32).and(self.holds(&[address.base, mbarrier.base], Kind::B32))
            }
            Op::Section(_)
            | Op::Label(_)
            | Op::Branch(_)
            | Op::Return
            | Op::Barrier
            | Op::ClusterArrive
            | Op::ClusterWait
            | Op::MbarrierPublish
            | Op::AwaitPriorGrid
            | Op::LaunchDependents => Ok(()),
        }
    }
}
