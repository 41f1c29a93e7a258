//! A tree's text, with no more brackets than Rust's precedence needs.

use super::tree::{Comparison, Function, Id, Node, Operator, Statistic, Tree};

/// How tightly an expression holds together.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Binding {
    Sum,
    Product,
    Cast,
    Atom,
}

pub(super) fn input_name(input: usize) -> String {
    format!("in{input}")
}

pub(super) fn output_name(output: usize) -> String {
    format!("out{output}")
}

impl Tree {
    /// Its statements, on one line.
    pub fn text(&self) -> String {
        let mut readers = vec![0; self.nodes.len()];
        self.nodes.iter().flat_map(|(node, _)| node.arguments()).for_each(|id| readers[id] += 1);
        let (mut statements, mut parts) = (Vec::new(), Vec::new());
        for (id, &(node, _)) in self.nodes.iter().enumerate() {
            let (text, binding) = expression(node, &parts);
            let (keyword, name) = match node {
                Node::Output(output, _) => ("", output_name(output)),
                _ if readers[id] == 0 || (readers[id] > 1 && !node.arguments().is_empty()) => {
                    ("let ", format!("v{id}"))
                }
                _ => {
                    parts.push((text, binding));
                    continue;
                }
            };
            statements.push(format!("{keyword}{name} = {text}"));
            parts.push((name, Binding::Atom));
        }
        statements.join("; ")
    }
}

fn expression(node: Node, parts: &[(String, Binding)]) -> (String, Binding) {
    let part = |id: Id, least| if parts[id].1 < least { format!("({})", parts[id].0) } else { parts[id].0.clone() };
    let call = |name: &str, count: Option<usize>| {
        let values = node.arguments().into_iter().map(|id| parts[id].0.clone());
        let arguments: Vec<_> = values.chain(count.map(|count| count.to_string())).collect();
        (format!("{name}({})", arguments.join(", ")), Binding::Atom)
    };
    match node {
        Node::Number(number) if number.fract() == 0.0 => (format!("{number}"), Binding::Atom),
        Node::Number(number) => (format!("{number:?}"), Binding::Atom),
        Node::Input(input) => (input_name(input), Binding::Atom),
        Node::Output(_, value) => parts[value].clone(),
        Node::Negate(value) => (format!("-{}", part(value, Binding::Atom)), Binding::Atom),
        Node::Binary(operator, a, b) => {
            let infix = |symbol, own, tighter| (format!("{} {symbol} {}", part(a, own), part(b, tighter)), own);
            match operator {
                Operator::Add => infix('+', Binding::Sum, Binding::Product),
                Operator::Subtract => infix('-', Binding::Sum, Binding::Product),
                Operator::Multiply => infix('*', Binding::Product, Binding::Cast),
                Operator::Divide => infix('/', Binding::Product, Binding::Cast),
                Operator::Min => call("min", None),
                Operator::Max => call("max", None),
                Operator::LeakyRelu => call("leaky_relu", None),
                Operator::Elu => call("elu", None),
            }
        }
        Node::Call(function, _) => call(function.name(), None),
        Node::Choice(comparison, ids) => {
            let [a, b, yes, no] = ids.map(|id| &parts[id].0);
            (format!("if {a} {} {b} {{ {yes} }} else {{ {no} }}", comparison.symbol()), Binding::Atom)
        }
        Node::Cast(dtype, value) => (format!("{} as {dtype}", part(value, Binding::Cast)), Binding::Cast),
        Node::Norm { centered, .. } => call(if centered { "norm" } else { "rms" }, None),
        Node::PerSet(Statistic::Mean, _) => call("mean", None),
        Node::PerSet(Statistic::Var, _) => call("var", None),
        Node::PerSet(Statistic::MeanSquare, _) => call("mean_square", None),
        Node::PerSet(Statistic::Amax, _) => call("amax", None),
        Node::BlockMax(len, _) => call("amax", Some(len)),
        Node::Rotate(distance, _) => call("rotate", Some(distance)),
    }
}

impl Comparison {
    fn symbol(self) -> &'static str {
        match self {
            Self::Less => "<",
            Self::AtMost => "<=",
            Self::Greater => ">",
            Self::AtLeast => ">=",
            Self::Equal => "==",
            Self::Unequal => "!=",
        }
    }
}

impl Function {
    /// What a text calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Abs => "abs",
            Self::Sqrt => "sqrt",
            Self::Rsqrt => "rsqrt",
            Self::Exp => "exp",
            Self::Ln => "ln",
            Self::Tanh => "tanh",
            Self::Erf => "erf",
            Self::Softplus => "softplus",
            Self::CeilPow2 => "ceil_pow2",
            Self::Relu => "relu",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Sigmoid => "sigmoid",
        }
    }
}
