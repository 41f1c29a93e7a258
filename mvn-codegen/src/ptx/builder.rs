//! Appends instructions to a kernel: registers, control flow and synchronization.
//!
//! Values borrow the builder, so arithmetic is written with Rust's operators. Asking again for a pure instruction
//! gives the earlier result where that is in scope, which lets parts derive an address or a mask wherever they need it.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Guard, Index, Inst, Kernel, Kind, Label, Op, Opcode, Param, Pred, Reg, Register, Source, Special};

/// What gives the same value wherever it stands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Expression {
    Computed(Opcode, [Source; 3]),
    Param(usize),
    Special(Special),
}

pub(crate) struct Builder {
    sm: u32,
    state: RefCell<State>,
}

struct State {
    kernel: Kernel,
    section: &'static str,
    labels: u32,
    /// For each register, whether it is written more than once.
    mutable: Vec<bool>,
    /// The standard hasher would take a third of the macro's time, since a debug build does not optimize it.
    known: FxHashMap<Expression, Reg>,
    /// The keys of `known`, oldest first.
    learned: Vec<Expression>,
}

/// The way out of the loop being built.
pub(crate) struct Exit<'k> {
    k: &'k Builder,
    label: Label,
}

impl Exit<'_> {
    pub fn when(&self, condition: Pred) {
        self.k.emit_if(condition, Op::Branch(self.label));
    }

    pub fn unless(&self, condition: Pred) {
        self.k.branch_unless(condition, self.label);
    }
}

impl Builder {
    pub fn new(sm: u32, threads: u32, (cluster, elastic): (u32, bool), params: Vec<Param>) -> Self {
        let (name, registers, body) = Default::default();
        let kernel =
            Kernel { name, params, threads, cluster, elastic, resident_blocks: 0, shared_bytes: 0, registers, body };
        let (mutable, known, learned) = Default::default();
        Self { sm, state: RefCell::new(State { kernel, section: "entry", labels: 0, mutable, known, learned }) }
    }

    pub fn finish(self, name: String, resident_blocks: u32) -> Kernel {
        self.emit(Op::Return);
        let mut kernel = Kernel { name, resident_blocks, ..self.state.into_inner().kernel };
        kernel.prune();
        kernel
    }

    /// The oldest GPU that the kernel must run on.
    pub fn sm(&self) -> u32 {
        self.sm
    }

    pub fn threads(&self) -> u32 {
        self.state.borrow().kernel.threads
    }

    /// Starts a section, which names the registers made in it.
    pub fn section(&self, name: &'static str) {
        self.state.borrow_mut().section = name;
        self.emit(Op::Section(name));
    }

    pub fn emit(&self, op: Op) {
        self.emit_guarded(None, op);
    }

    pub fn emit_if(&self, condition: Pred, op: Op) {
        match condition.source() {
            Source::Reg(predicate) => self.emit_guarded(Some(Guard { predicate, negated: false }), op),
            Source::Imm(0) => {}
            Source::Imm(_) => self.emit(op),
        }
    }

    fn emit_guarded(&self, guard: Option<Guard>, op: Op) {
        self.state.borrow_mut().kernel.body.push(Inst { guard, op });
    }

    pub(super) fn register(&self, kind: Kind) -> Reg {
        let state = &mut *self.state.borrow_mut();
        state.kernel.registers.push(Register { kind, section: state.section, number: 0 });
        state.mutable.push(false);
        Reg(state.mutable.len() as u32 - 1)
    }

    /// Emits an instruction that writes one new register.
    pub(super) fn define(&self, kind: Kind, op: impl FnOnce(Reg) -> Op) -> Reg {
        let dst = self.register(kind);
        self.emit(op(dst));
        dst
    }

    pub(super) fn compute(&self, opcode: Opcode, sources: &[Source]) -> Reg {
        let mut src = [Source::Imm(0); 3];
        src[..sources.len()].copy_from_slice(sources);
        let define = || self.define(opcode.signature().0, |dst| Op::Compute { opcode, dst, src });
        let is_mutable =
            |source: &Source| matches!(source, Source::Reg(reg) if self.state.borrow().mutable[reg.0 as usize]);
        if sources.iter().any(is_mutable) {
            define()
        } else {
            self.remembered(Expression::Computed(opcode, src), define)
        }
    }

    fn remembered(&self, expression: Expression, define: impl FnOnce() -> Reg) -> Reg {
        if let Some(&known) = self.state.borrow().known.get(&expression) {
            return known;
        }
        let dst = define();
        let state = &mut *self.state.borrow_mut();
        state.known.insert(expression, dst);
        state.learned.push(expression);
        dst
    }

    pub(super) fn assign(&self, dst: Reg, value: Source) {
        let opcode = moving(self.state.borrow().kernel.registers[dst.0 as usize].kind);
        self.emit(Op::Compute { opcode, dst, src: [value, Source::Imm(0), Source::Imm(0)] });
    }

    /// A register that may be assigned again.
    pub(super) fn variable(&self, kind: Kind, initial: Source) -> Reg {
        let reg = self.register(kind);
        self.state.borrow_mut().mutable[reg.0 as usize] = true;
        self.assign(reg, initial);
        reg
    }

    pub(super) fn in_register(&self, kind: Kind, source: Source) -> Reg {
        match source {
            Source::Reg(reg) => reg,
            Source::Imm(_) => self.compute(moving(kind), &[source]),
        }
    }

    pub(super) fn special(&self, special: Special) -> Reg {
        self.remembered(Expression::Special(special), || self.define(Kind::B32, |dst| Op::ReadSpecial { dst, special }))
    }

    pub(super) fn param(&self, param: usize) -> Reg {
        let kind = self.state.borrow().kernel.params[param].kind;
        self.remembered(Expression::Param(param), || self.define(kind, |dst| Op::ReadParam { dst, param }))
    }

    /// Reserves shared memory, and gives its offset.
    pub(super) fn reserve_shared(&self, bytes: u32) -> u32 {
        let used = &mut self.state.borrow_mut().kernel.shared_bytes;
        std::mem::replace(used, *used + bytes.next_multiple_of(16))
    }

    fn label(&self) -> Label {
        let labels = &mut self.state.borrow_mut().labels;
        Label(std::mem::replace(labels, *labels + 1))
    }

    fn branch_unless(&self, condition: Pred, target: Label) {
        match condition.source() {
            Source::Reg(predicate) => self.emit_guarded(Some(Guard { predicate, negated: true }), Op::Branch(target)),
            Source::Imm(0) => self.emit(Op::Branch(target)),
            Source::Imm(_) => {}
        }
    }

    /// Builds code that may be skipped, so that nothing after it reuses its results unasked.
    fn scoped<T>(&self, body: impl FnOnce() -> T) -> T {
        let before = self.state.borrow().learned.len();
        let result = body();
        let state = &mut *self.state.borrow_mut();
        for expression in state.learned.drain(before..) {
            state.known.remove(&expression);
        }
        result
    }

    /// Runs `body` in the threads where `condition` holds.
    pub fn when(&self, condition: Pred, body: impl FnOnce()) {
        match condition.constant() {
            Some(true) => body(),
            Some(false) => {}
            None => {
                let end = self.label();
                self.branch_unless(condition, end);
                self.scoped(body);
                self.emit(Op::Label(end));
            }
        }
    }

    /// Runs `case` for the value that `index` has, which is one of `values`.
    pub fn switch(&self, index: Index, values: Range<u64>, case: &impl Fn(u64)) {
        let middle = values.start.midpoint(values.end);
        if middle == values.start {
            return self.scoped(|| case(middle));
        }
        let (upper, end) = (self.label(), self.label());
        self.branch_unless(index.less_than(middle), upper);
        self.scoped(|| self.switch(index, values.start..middle, case));
        self.emit(Op::Branch(end));
        self.emit(Op::Label(upper));
        self.scoped(|| self.switch(index, middle..values.end, case));
        self.emit(Op::Label(end));
    }

    /// Runs `body` until it takes the exit. What it made before that exit may be used afterwards.
    pub fn repeat<T>(&self, body: impl FnOnce(&Exit) -> T) -> T {
        let (top, end) = (self.label(), self.label());
        self.emit(Op::Label(top));
        let result = self.scoped(|| body(&Exit { k: self, label: end }));
        self.emit(Op::Branch(top));
        self.emit(Op::Label(end));
        result
    }

    /// Runs `body` for each index below `count`, which is at least 1, and gives the last round's result.
    pub fn count_to<'k, T>(&'k self, count: Index<'k>, body: impl FnOnce(Index<'k>) -> T) -> T {
        if count.max() <= 1 {
            return body(self.index(0));
        }
        let round = self.index(0).counter(count.max() - 1);
        self.repeat(|exit| {
            let result = body(round);
            let next = round + 1;
            exit.unless(next.less_than(count));
            round.assign(next);
            result
        })
    }
}

fn moving(kind: Kind) -> Opcode {
    match kind {
        Kind::F32 => Opcode::MovF32,
        Kind::F64 => Opcode::MovF64,
        Kind::B64 => Opcode::MovB64,
        Kind::Pred | Kind::B16 | Kind::B32 => Opcode::MovB32,
    }
}
