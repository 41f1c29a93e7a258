//! A formula as the tests see it.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use mvn_runtime::DType;

/// A node's position in its tree.
pub type Id = usize;

/// Nodes that refer to earlier ones. One with several readers is printed as a `let`.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    /// Each node, with the elements that share its value.
    pub nodes: Vec<(Node, Scope)>,
}

/// One value. Inputs and outputs go by their positions in the case.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Node {
    Number(f32),
    Input(usize),
    Output(usize, Id),
    Negate(Id),
    Binary(Operator, Id, Id),
    Call(Function, Id),
    /// Of two sides and two branches.
    Choice(Comparison, [Id; 4]),
    Cast(DType, Id),
    /// `norm`, or `rms` if it is not `centered`.
    Norm {
        centered: bool,
        value: Id,
        epsilon: Option<Id>,
    },
    PerSet(Statistic, Id),
    BlockMax(usize, Id),
    Rotate(usize, Id),
}

/// What takes two values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
    LeakyRelu,
    Elu,
}

/// What takes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Function {
    Abs,
    Sqrt,
    Rsqrt,
    Exp,
    Ln,
    Tanh,
    Erf,
    Softplus,
    CeilPow2,
    Relu,
    Silu,
    Gelu,
    GeluTanh,
    Sigmoid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Comparison {
    Less,
    AtMost,
    Greater,
    AtLeast,
    Equal,
    Unequal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Statistic {
    Mean,
    Var,
    MeanSquare,
    Amax,
}

/// The elements that share a value. A number counts as a set's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// A whole set.
    Set,
    /// This many along the last axis.
    Run(usize),
}

impl Scope {
    /// Each element has a value of its own.
    pub const ELEMENT: Self = Self::Run(1);

    fn finer(self, other: Self) -> Self {
        match (self, other) {
            (Self::Run(a), Self::Run(b)) => Self::Run(a.min(b)),
            (Self::Set, scope) | (scope, Self::Set) => scope,
        }
    }
}

impl Node {
    /// The nodes that it reads, in the order of the text.
    pub fn arguments(self) -> Vec<Id> {
        match self {
            Self::Number(_) | Self::Input(_) => Vec::new(),
            Self::Output(_, value) | Self::Negate(value) | Self::Call(_, value) | Self::Cast(_, value) => vec![value],
            Self::PerSet(_, value) | Self::BlockMax(_, value) | Self::Rotate(_, value) => vec![value],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Choice(_, parts) => parts.to_vec(),
            Self::Norm { value, epsilon, .. } => [value].into_iter().chain(epsilon).collect(),
        }
    }
}

impl Tree {
    /// Adds any node but an input.
    pub(super) fn add(&mut self, node: Node) -> Id {
        let scope = match node {
            Node::Norm { .. } | Node::Rotate(..) => Scope::ELEMENT,
            Node::PerSet(..) => Scope::Set,
            Node::BlockMax(len, _) => Scope::Run(len),
            _ => node.arguments().into_iter().map(|id| self.scope(id)).fold(Scope::Set, Scope::finer),
        };
        self.add_with_scope(node, scope)
    }

    pub(super) fn add_with_scope(&mut self, node: Node, scope: Scope) -> Id {
        self.nodes.push((node, scope));
        self.nodes.len() - 1
    }

    pub(super) fn node(&self, id: Id) -> Node {
        self.nodes[id].0
    }

    pub(super) fn scope(&self, id: Id) -> Scope {
        self.nodes[id].1
    }
}

impl Function {
    /// Every function.
    pub const ALL: [Self; 14] = {
        use Function::*;
        [Abs, Sqrt, Rsqrt, Exp, Ln, Tanh, Erf, Softplus, CeilPow2, Relu, Silu, Gelu, GeluTanh, Sigmoid]
    };

    /// Its value in f64.
    pub fn exact(self, v: f64) -> f64 {
        let sigmoid = |v: f64| 1.0 / (1.0 + (-v).exp());
        match self {
            Self::Abs => v.abs(),
            Self::Sqrt => v.sqrt(),
            Self::Rsqrt => 1.0 / v.sqrt(),
            Self::Exp => v.exp(),
            Self::Ln => v.ln(),
            Self::Tanh => v.tanh(),
            Self::Erf => libm::erf(v),
            Self::Softplus if v > 100.0 => v,
            Self::Softplus => v.exp().ln_1p(),
            Self::CeilPow2 => v.log2().ceil().exp2(),
            Self::Relu if v < 0.0 => 0.0,
            Self::Relu => v,
            Self::Silu => v * sigmoid(v),
            Self::Gelu => v * 0.5 * libm::erfc(-v * FRAC_1_SQRT_2),
            Self::GeluTanh => v * sigmoid((8.0 / PI).sqrt() * (v + 0.044715 * v * v * v)),
            Self::Sigmoid => sigmoid(v),
        }
    }

    /// Where it turns from falling to rising. The others only rise or only fall.
    pub(super) fn lowest_point(self) -> Option<f64> {
        match self {
            Self::Abs => Some(0.0),
            Self::Silu => Some(-1.278_464_542_761),
            Self::Gelu => Some(-0.751_791_524_694),
            Self::GeluTanh => Some(-0.752_461_422_071),
            _ => None,
        }
    }
}
