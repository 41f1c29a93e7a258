//! Just enough of an assembler for the tests.

use mvn_codegen::ptx::*;
use mvn_sim::{Fault, FaultKind, Launch, Memory, run};

pub use Source::{Imm, Reg as R};

pub const SEEDS: std::ops::Range<u64> = 0..12;

/// A kernel whose one parameter points to `data`.
pub struct Asm {
    pub kernel: Kernel,
    pub thread: Reg,
    pub data: Reg,
    pub shared: Reg,
}

impl Asm {
    pub fn new(threads: u32) -> Self {
        let kernel = Kernel {
            name: "test".into(),
            params: vec![Param { name: "data".into(), kind: Kind::B64 }],
            threads,
            cluster: 1,
            elastic: false,
            resident_blocks: 0,
            shared_bytes: 512,
            registers: Vec::new(),
            body: Vec::new(),
        };
        let mut k = Self { kernel, thread: Reg(0), data: Reg(0), shared: Reg(0) };
        k.thread = k.special(Special::Thread);
        k.shared = k.special(Special::SharedBase);
        k.data = k.define(Kind::B64, |dst| Op::ReadParam { dst, param: 0 });
        k
    }

    pub fn register(&mut self, kind: Kind) -> Reg {
        let number = self.kernel.registers.len() as u32;
        self.kernel.registers.push(Register { kind, section: "t", number });
        Reg(number)
    }

    pub fn emit(&mut self, op: Op) {
        self.kernel.body.push(Inst { guard: None, op });
    }

    /// Guards the last instruction.
    pub fn only_if(&mut self, predicate: Reg) {
        self.kernel.body.last_mut().unwrap().guard = Some(Guard { predicate, negated: false });
    }

    pub fn only_unless(&mut self, predicate: Reg) {
        self.kernel.body.last_mut().unwrap().guard = Some(Guard { predicate, negated: true });
    }

    pub fn define(&mut self, kind: Kind, op: impl FnOnce(Reg) -> Op) -> Reg {
        let dst = self.register(kind);
        self.emit(op(dst));
        dst
    }

    pub fn special(&mut self, special: Special) -> Reg {
        self.define(Kind::B32, |dst| Op::ReadSpecial { dst, special })
    }

    pub fn assign(&mut self, dst: Reg, opcode: Opcode, sources: &[Source]) {
        let src = std::array::from_fn(|place| sources.get(place).copied().unwrap_or(Imm(0)));
        self.emit(Op::Compute { opcode, dst, src });
    }

    pub fn op(&mut self, opcode: Opcode, sources: &[Source]) -> Reg {
        let dst = self.register(opcode.signature().0);
        self.assign(dst, opcode, sources);
        dst
    }

    pub fn below(&mut self, value: Reg, limit: u64) -> Reg {
        self.op(Opcode::LessU32, &[R(value), Imm(limit)])
    }

    pub fn thread_is(&mut self, thread: u64) -> Reg {
        let distance = self.op(Opcode::SubU32, &[R(self.thread), Imm(thread)]);
        self.below(distance, 1)
    }

    pub fn fixed(&self, space: Space, offset: i32) -> Address {
        Address { base: if space == Space::Global { self.data } else { self.shared }, offset }
    }

    /// `index * stride + offset` bytes into `data` or shared memory.
    pub fn at(&mut self, space: Space, index: Reg, stride: u64, offset: i32) -> Address {
        let (mul, add) = match space {
            Space::Global => (Opcode::MulWideU32, Opcode::AddU64),
            Space::Shared => (Opcode::MulU32, Opcode::AddU32),
        };
        let bytes = self.op(mul, &[R(index), Imm(stride)]);
        Address { base: self.op(add, &[R(self.fixed(space, 0).base), R(bytes)]), offset }
    }

    pub fn load(&mut self, space: Space, unit: Unit, count: usize, address: Address) -> Vec<Reg> {
        let dst: Vec<_> = (0..count).map(|_| self.register(Kind::B32)).collect();
        self.emit(Op::Load { space, unit, dst: dst.clone(), address });
        dst
    }

    pub fn load_word(&mut self, space: Space, address: Address) -> Reg {
        self.load(space, Unit::B32, 1, address)[0]
    }

    pub fn store(&mut self, space: Space, unit: Unit, src: &[Reg], address: Address) {
        self.emit(Op::Store { space, unit, src: src.to_vec(), address });
    }

    /// `data[index] = value`
    pub fn output(&mut self, index: Reg, value: Reg) {
        let address = self.at(Space::Global, index, 4, 0);
        self.store(Space::Global, Unit::B32, &[value], address);
    }

    pub fn verified(&self) -> Verified {
        let mut kernel = self.kernel.clone();
        kernel.body.push(Inst { guard: None, op: Op::Return });
        kernel.verify().unwrap()
    }

    /// Runs over 256 zeroed words, and gives them back.
    pub fn run(&self, grid: [u32; 2], seed: u64) -> Result<Vec<u32>, Fault> {
        let (mut memory, mut bytes) = (Memory::new(), [0; 1024]);
        let data = memory.allocate("data", 1024, 0);
        memory.write(data, &bytes);
        run(&Launch { seed, fuel: Some(10_000), ..Launch::new(&self.verified(), grid, &[data]) }, &mut memory)?;
        memory.read(data, &mut bytes);
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    #[track_caller]
    pub fn gives(&self, grid: [u32; 2], words: impl IntoIterator<Item = u32>) {
        let words: Vec<_> = words.into_iter().collect();
        for seed in SEEDS {
            assert_eq!(self.run(grid, seed).unwrap()[..words.len()], words, "seed {seed}");
        }
    }

    /// Every seed must give this kind of fault, with each of `quotes` in its message.
    #[track_caller]
    pub fn faults(&self, grid: [u32; 2], kind: FaultKind, quotes: &[&str]) {
        for seed in SEEDS {
            let fault = self.run(grid, seed).expect_err("the kernel is wrong");
            assert_eq!(fault.kind, kind, "{fault}");
            assert!(quotes.iter().all(|quote| fault.to_string().contains(quote)), "{fault}\nlacks one of {quotes:?}");
        }
    }
}
