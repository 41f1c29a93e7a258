//! Spells instructions as PTX text. It decides nothing.

use std::fmt::{self, Display, Formatter};

use super::{Address, Inst, Isa, Kernel, Kind, Label, Op, Reg, Source, Space, Special, Unit, Verified};

const SHARED: &str = "scratch";

/// One module of `kernels` for `sm`, at the lowest version that serves. `sm` is raised if a kernel needs more.
pub fn print_module<'a>(sm: u32, kernels: impl IntoIterator<Item = &'a Verified>) -> String {
    let kernels: Vec<_> = kernels.into_iter().collect();
    let isa = kernels.iter().fold(Isa { sm, ..Isa::BASE }, |isa, kernel| isa.with(kernel.isa()));
    let version = isa.version.max(first_version_with(isa.sm));
    let mut text = format!(".version {}.{}\n.target sm_{}\n.address_size 64\n", version / 10, version % 10, isa.sm);
    if kernels.iter().any(|kernel| kernel.shared_bytes > 0) {
        text += &format!("\n.extern .shared .align 16 .b8 {SHARED}[];\n");
    }
    text.extend(kernels.iter().map(|kernel| Spelled(kernel, Entry).to_string()));
    text
}

fn first_version_with(sm: u32) -> u32 {
    match sm {
        ..80 => 63,
        80..86 => 70,
        86 => 71,
        87 => 74,
        88..100 => 78,
        100 | 101 => 86,
        120 => 87,
        _ => 88,
    }
}

impl Kernel {
    /// The instruction at `position` of the body, as it is printed.
    pub fn line(&self, position: usize) -> String {
        Spelled(self, &self.body[position]).to_string()
    }
}

/// A part of a kernel, with the kernel that names its registers and parameters.
struct Spelled<'a, T>(&'a Kernel, T);

struct Entry;

impl Display for Spelled<'_, Entry> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let kernel = self.0;
        write!(f, "\n.visible .entry {}(", kernel.name)?;
        for (position, param) in kernel.params.iter().enumerate() {
            write!(f, "{}\n    .param .{} {}", if position == 0 { "" } else { "," }, param.kind.name(), param.name)?;
        }
        writeln!(f, "\n)\n.reqntid {}", kernel.threads)?;
        if kernel.elastic {
            writeln!(f, ".explicitcluster")?;
        } else if kernel.cluster > 1 {
            writeln!(f, ".reqnctapercluster 1, {}, 1", kernel.cluster)?;
        }
        if kernel.resident_blocks > 0 {
            writeln!(f, ".minnctapersm {}", kernel.resident_blocks)?;
        }
        writeln!(f, "{{")?;
        for (section, kind, count) in register_banks(kernel) {
            writeln!(f, "    .reg .{} %{section}_{}<{count}>;", kind.declared().name(), kind.letter())?;
        }
        for inst in &kernel.body {
            let indent = match inst.op {
                Op::Section(_) => "\n    ",
                Op::Label(_) => "",
                _ => "    ",
            };
            writeln!(f, "{indent}{}", Spelled(kernel, inst))?;
        }
        writeln!(f, "}}")
    }
}

/// How many registers of each kind each section has.
fn register_banks(kernel: &Kernel) -> Vec<(&'static str, Kind, u32)> {
    let mut banks: Vec<(&str, Kind, u32)> = Vec::new();
    for inst in &kernel.body {
        inst.op.for_each_def(|reg| {
            let register = kernel.registers[reg.0 as usize];
            match banks.iter_mut().rfind(|bank| bank.1 == register.kind && bank.0 == register.section) {
                Some(bank) => bank.2 = bank.2.max(register.number + 1),
                None => banks.push((register.section, register.kind, register.number + 1)),
            }
        });
    }
    banks
}

impl Display for Spelled<'_, &Inst> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self(kernel, inst) = *self;
        let r = |reg: &Reg| Spelled(kernel, *reg);
        let at = |address: &Address| Spelled(kernel, *address);
        if let Some(guard) = inst.guard {
            write!(f, "@{}{} ", if guard.negated { "!" } else { "" }, r(&guard.predicate))?;
        }
        match &inst.op {
            Op::Section(name) => return write!(f, "// {name}"),
            Op::Label(Label(label)) => return write!(f, "$L{label}:"),
            Op::Branch(Label(label)) => write!(f, "bra $L{label}"),
            Op::Return => write!(f, "ret"),
            Op::Compute { opcode, dst, src } => {
                write!(f, "{} {}", opcode.mnemonic(), r(dst))?;
                let mut sources = src.iter().zip(opcode.signature().1);
                sources.try_for_each(|(&source, &kind)| write!(f, ", {}", Spelled(kernel, (source, kind))))
            }
            Op::Join { dst, low, high } => write!(f, "mov.b32 {}, {{{}, {}}}", r(dst), r(low), r(high)),
            Op::Split { low, high, src } => write!(f, "mov.b32 {{{}, {}}}, {}", r(low), r(high), r(src)),
            Op::ReadSpecial { dst, special } => write!(f, "mov.u32 {}, {}", r(dst), special.name()),
            Op::ReadParam { dst, param } => {
                let param = &kernel.params[*param];
                write!(f, "ld.param.{} {}, [{}]", param.kind.name(), r(dst), param.name)
            }
            Op::Load { space, unit, dst, address } => {
                let form = Form(*space, dst.len(), *unit);
                write!(f, "ld{form} {}, {}", Spelled(kernel, &dst[..]), at(address))
            }
            Op::Store { space, unit, src, address } => {
                let form = Form(*space, src.len(), *unit);
                write!(f, "st{form} {}, {}", at(address), Spelled(kernel, &src[..]))
            }
            Op::Prefetch { address } => write!(f, "prefetch.global.L2 {}", at(address)),
            Op::Shuffle { dst, src, lane_mask } => {
                write!(f, "shfl.sync.bfly.b32 {}, {}, {lane_mask}, 31, 0xffffffff", r(dst), r(src))
            }
            Op::WarpAny { dst, src } => write!(f, "vote.sync.any.pred {}, {}, 0xffffffff", r(dst), r(src)),
            Op::Barrier => write!(f, "bar.sync 0"),
            Op::BarrierAny { dst, src } => write!(f, "bar.red.or.pred {}, 0, {}", r(dst), r(src)),
            Op::ClusterArrive => write!(f, "barrier.cluster.arrive.relaxed.aligned"),
            Op::ClusterWait => write!(f, "barrier.cluster.wait.aligned"),
            Op::MapToBlock { dst, address, rank } => {
                write!(f, "mapa.shared::cluster.u32 {}, {}, {}", r(dst), r(address), r(rank))
            }
            Op::MbarrierInit { mbarrier } => write!(f, "mbarrier.init.shared.b64 {}, 1", at(mbarrier)),
            Op::MbarrierPublish => write!(f, "fence.mbarrier_init.release.cluster"),
            Op::MbarrierExpect { mbarrier, bytes } => {
                write!(f, "mbarrier.arrive.expect_tx.shared.b64 _, {}, {}", at(mbarrier), r(bytes))
            }
            Op::MbarrierTryWait { dst, mbarrier } => {
                write!(f, "mbarrier.try_wait.parity.acquire.cluster.shared.b64 {}, {}, 0", r(dst), at(mbarrier))
            }
            Op::StoreAsync { src, address, mbarrier } => {
                write!(f, "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 ")?;
                write!(f, "{}, {}, {}", at(address), Spelled(kernel, &src[..]), at(mbarrier))
            }
            Op::AddRelease { dst, address, amount } => {
                write!(f, "atom.add.release.gpu.global.u32 {}, {}, {}", r(dst), at(address), r(amount))
            }
            Op::LoadAcquire { dst, address } => write!(f, "ld.acquire.gpu.global.u32 {}, {}", r(dst), at(address)),
            Op::Post { src, address } => {
                write!(f, "st.relaxed.gpu.global.v4.b32 {}, {}", at(address), Spelled(kernel, &src[..]))
            }
            Op::Poll { dst, address } => {
                write!(f, "ld.relaxed.gpu.global.v4.b32 {}, {}", Spelled(kernel, &dst[..]), at(address))
            }
            Op::AwaitPriorGrid => write!(f, "griddepcontrol.wait"),
            Op::LaunchDependents => write!(f, "griddepcontrol.launch_dependents"),
        }?;
        f.write_str(";")
    }
}

impl Display for Spelled<'_, Reg> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let register = self.0.registers[self.1.0 as usize];
        write!(f, "%{}_{}{}", register.section, register.kind.letter(), register.number)
    }
}

impl Display for Spelled<'_, &[Reg]> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let [only] = self.1 {
            return Spelled(self.0, *only).fmt(f);
        }
        for (position, reg) in self.1.iter().enumerate() {
            write!(f, "{}{}", if position == 0 { "{" } else { ", " }, Spelled(self.0, *reg))?;
        }
        f.write_str("}")
    }
}

impl Display for Spelled<'_, (Source, Kind)> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.1 {
            (Source::Reg(reg), _) => Spelled(self.0, reg).fmt(f),
            (Source::Imm(bits), Kind::F32) => write!(f, "0f{bits:08X}"),
            (Source::Imm(bits), Kind::F64) => write!(f, "0d{bits:016X}"),
            (Source::Imm(bits @ 0x100_0000..), _) => write!(f, "{bits:#x}"),
            (Source::Imm(bits), _) => write!(f, "{bits}"),
        }
    }
}

impl Display for Spelled<'_, Address> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.1 {
            Address { base, offset: 0 } => write!(f, "[{}]", Spelled(self.0, base)),
            Address { base, offset } => write!(f, "[{}+{offset}]", Spelled(self.0, base)),
        }
    }
}

/// The modifiers of `ld` and `st`.
struct Form(Space, usize, Unit);

impl Display for Form {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self.0 {
            Space::Global => ".global",
            Space::Shared => ".shared",
        })?;
        if self.1 > 1 {
            write!(f, ".v{}", self.1)?;
        }
        f.write_str(match self.2 {
            Unit::U8 => ".u8",
            Unit::U16 => ".u16",
            Unit::B32 => ".b32",
            Unit::B64 => ".b64",
        })
    }
}

impl Kind {
    fn name(self) -> &'static str {
        ["pred", "b16", "b32", "f32", "b64", "f64"][self as usize]
    }

    fn letter(self) -> &'static str {
        ["p", "h", "r", "f", "rd", "fd"][self as usize]
    }

    fn declared(self) -> Self {
        match self {
            Self::F32 => Self::B32,
            Self::F64 => Self::B64,
            untyped => untyped,
        }
    }
}

impl Special {
    fn name(self) -> &'static str {
        match self {
            Self::Thread => "%tid.x",
            Self::BlockX => "%ctaid.x",
            Self::BlockY => "%ctaid.y",
            Self::BlocksX => "%nctaid.x",
            Self::BlocksY => "%nctaid.y",
            Self::GridWorkspaceHigh => "%envreg1",
            Self::GridWorkspaceLow => "%envreg2",
            Self::SharedBase => SHARED,
        }
    }
}
