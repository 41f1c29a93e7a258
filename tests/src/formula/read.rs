//! Reads a text that a test has written into a tree, without mvn's parser. It has no `if`, and panics at a mistake.

use std::collections::BTreeMap;
use std::iter::Peekable;

use mvn_runtime::{DType, Step};

use super::case::{Contents, FormulaCase, Input, scope_of};
use super::tree::{Function, Id, Node, Operator, Statistic, Tree};
use crate::number::FLOATS;
use crate::{Case, Tensor};

/// Names with spaces between them, and the type and the shape that each has.
pub type Inputs<'a> = (&'a str, DType, &'a [usize]);

impl FormulaCase {
    /// The formula of `text` over the sets of a bare norm.
    pub fn written(frame: &Case, text: &str, given: &[Inputs]) -> Self {
        let spaced = "=+-*/(),;".chars().fold(text.to_owned(), |text, mark| text.replace(mark, &format!(" {mark} ")));
        let mut reader =
            Reader { words: spaced.split_whitespace().peekable(), tree: Tree::default(), names: BTreeMap::new() };
        let mut inputs = Vec::new();
        for &(names, dtype, shape) in given {
            let contents = match dtype {
                DType::U8 => Contents::Mask(1.0),
                _ if shape == frame.shape() => Contents::Sets,
                _ => Contents::Normal(0.7, 0.5),
            };
            for name in names.split(' ') {
                let id = reader.tree.add_with_scope(Node::Input(inputs.len()), scope_of(frame, shape));
                reader.names.insert(name, id);
                inputs.push(Input::new(name.to_owned(), Some(Tensor::dense(dtype, shape)), contents));
            }
        }
        let outputs = reader.statements();
        Self::of_text(frame.clone(), text, reader.tree, inputs, |number| outputs[number].to_owned())
    }

    /// The backward step, with `saved` and with the gradients of these inputs and outputs in their tensors' types.
    pub fn with_gradients(mut self, names: &str) -> Self {
        let like = |name: &str, tensor: Option<&Tensor>| {
            tensor.filter(|_| names.split(' ').any(|it| it == name)).map(|it| Tensor::dense(it.dtype, &it.shape))
        };
        self.inputs.iter_mut().for_each(|input| input.gradient = like(&input.name, input.tensor.as_ref()));
        self.outputs.iter_mut().for_each(|output| output.gradient = like(&output.name, Some(&output.tensor)));
        assert_eq!(self.gradients().count(), names.split(' ').count(), "one of `{names}` is no tensor of the formula");
        (self.frame.step, self.saves) = (Step::Backward, true);
        self.described()
    }
}

struct Reader<'a> {
    words: Peekable<std::str::SplitWhitespace<'a>>,
    tree: Tree,
    names: BTreeMap<&'a str, Id>,
}

impl<'a> Reader<'a> {
    fn word(&mut self) -> &'a str {
        self.words.next().expect("the text goes on")
    }

    fn takes(&mut self, word: &str) -> bool {
        self.words.next_if_eq(&word).is_some()
    }

    /// Gives the outputs' names.
    fn statements(&mut self) -> Vec<&'a str> {
        let mut outputs = Vec::new();
        loop {
            let (is_output, name) = (!self.takes("let"), self.word());
            assert_eq!(self.word(), "=");
            let mut value = self.sum();
            if is_output {
                value = self.tree.add(Node::Output(outputs.len(), value));
                outputs.push(name);
            }
            self.names.insert(name, value);
            if !self.takes(";") {
                assert_eq!(self.words.next(), None);
                return outputs;
            }
        }
    }

    fn sum(&mut self) -> Id {
        let product =
            |reader: &mut Self| reader.chain([("*", Operator::Multiply), ("/", Operator::Divide)], Self::cast);
        self.chain([("+", Operator::Add), ("-", Operator::Subtract)], product)
    }

    fn chain(&mut self, operators: [(&str, Operator); 2], operand: fn(&mut Self) -> Id) -> Id {
        let mut value = operand(self);
        while let Some((_, operator)) = operators.into_iter().find(|(mark, _)| self.takes(mark)) {
            let other = operand(self);
            value = self.tree.add(Node::Binary(operator, value, other));
        }
        value
    }

    fn cast(&mut self) -> Id {
        let value = self.atom();
        if !self.takes("as") {
            return value;
        }
        let name = self.word();
        self.tree.add(Node::Cast(FLOATS.into_iter().find(|it| it.name() == name).expect("it is a float type"), value))
    }

    fn atom(&mut self) -> Id {
        let word = self.word();
        if let Ok(number) = word.parse() {
            return self.tree.add(Node::Number(number));
        } else if word != "(" && !self.takes("(") {
            return self.names[word];
        }
        let (value, second) = (self.sum(), self.takes(",").then(|| self.sum()));
        assert_eq!(self.word(), ")");
        self.tree.add(match (word, second.map(|id| (id, self.tree.node(id)))) {
            ("(", None) => return value,
            ("norm" | "rms", _) => Node::Norm { centered: word == "norm", value, epsilon: second },
            ("mean", None) => Node::PerSet(Statistic::Mean, value),
            ("var", None) => Node::PerSet(Statistic::Var, value),
            ("min", Some((other, _))) => Node::Binary(Operator::Min, value, other),
            ("max", Some((other, _))) => Node::Binary(Operator::Max, value, other),
            ("rotate", Some((_, Node::Number(distance)))) => Node::Rotate(distance as usize, value),
            _ => Node::Call(Function::ALL.into_iter().find(|it| it.name() == word).expect("it is a function"), value),
        })
    }
}
