//! Values that one call or launch leaves in memory, so that a later one need not work them out again.

use super::{Graph, Id, Node, Scope, Tensor, Usage};
use crate::{DType, Operand, Operands};

impl Graph {
    /// Also writes some `values` of each set, as the fields of one tensor.
    pub(super) fn leaving(mut self, operand: Operand, values: &[Id]) -> Self {
        self.tensors[operand] = Tensor::of_fields(values.len(), Usage::Stored);
        self.results.extend(values.iter().map(|&value| (operand, value)));
        self
    }

    /// Reads those values from that tensor.
    pub(super) fn taking(mut self, operand: Operand, values: &[Id]) -> Self {
        self.tensors[operand] = Tensor::of_fields(values.len(), Usage::Weight);
        let field = |id| values.iter().position(|&value| value == id).map(|at| Node::Field(operand, at as u16));
        self.rebuilt(|new, id, node| new.add(field(id).unwrap_or(node))).pruned()
    }

    /// Reads those of the forward step's `outputs`, each given with its node, that leave the least to read.
    pub(super) fn reading_least(&self, outputs: &[(Operand, Id)]) -> Self {
        let cost = |chosen: &[(Operand, Id)]| {
            let output = |id| chosen.iter().find(|output| output.1 == id).map(|output| output.0);
            let reached = self.reach(self.results.iter().map(|result| result.1), |id| output(id).is_some());
            let read = reached.into_iter().filter_map(|id| output(id).or(self[id].input()));
            let streams = read.map(|operand| self.tensor(operand)).filter(|tensor| tensor.usage == Usage::Stream);
            streams.map(|stream| stream.dtype.bytes()).sum::<usize>()
        };
        // In a tie the output wins, since it also saves arithmetic and its inputs may have been written over.
        let mut chosen = outputs.to_vec();
        for output in outputs.iter().rev() {
            let rest: Vec<_> = chosen.iter().copied().filter(|other| other != output).collect();
            chosen = if cost(&rest) < cost(&chosen) { rest } else { chosen };
        }
        if cost(&[]) < cost(&chosen) {
            chosen.clear();
        }
        let input = |id| chosen.iter().find(|output| output.1 == id).map(|output| Node::Input(output.0));
        self.rebuilt(|new, id, node| new.add(input(id).unwrap_or(node))).pruned()
    }

    /// Without the inputs that it does not read, but for those that are `kept`.
    pub(super) fn without_unread(mut self, kept: Operands) -> Self {
        let operand = |(_, node): (Id, &Node)| if let Node::Scalar(it) = *node { Some(it) } else { node.input() };
        let used = kept | self.nodes().filter_map(operand).collect::<Operands>();
        self.tensors.iter_mut().filter(|(operand, _)| !used.has(*operand)).for_each(|(_, tensor)| *tensor = None);
        Self { scalars: self.scalars & used, ..self }
    }

    /// Parts it into a graph for the outputs that are stored, and one for each of the `groups` of those that are summed.
    ///
    /// The latter know nothing of sets. What they need of reductions, the first leaves for them in the workspace.
    pub(crate) fn apart(&self, groups: &[Operands]) -> (Self, Vec<Self>) {
        let summed = groups.iter().fold(Operands::default(), |all, &group| all | group);
        let needs_sets = self.infer(|id, facts: &[bool]| match &self[id] {
            Node::Reduce(..) | Node::SetLen => true,
            node => node.arguments().iter().any(|argument| facts[argument.number()]),
        });
        let roots: Vec<_> = self.results.iter().filter(|result| summed.has(result.0)).map(|result| result.1).collect();
        let mut left = self.pass(&roots, &[]).shared;
        left.retain(|id| needs_sets[id.number()]);

        let (outputs, rest): (Operands, _) =
            (self.results.iter().map(|result| result.0).collect(), self.clone().taking(Operand::WORKSPACE, &left));
        let summing =
            groups.iter().map(|&group| rest.without(outputs - group).without_unread(group).without_sets()).collect();
        (self.clone().leaving(Operand::WORKSPACE, &left).without(summed), summing)
    }

    /// Some `outputs`, each as the sum of a plane of the subtotals in the workspace.
    pub(crate) fn of_planes(&self, outputs: impl Iterator<Item = (Operand, usize)>) -> Self {
        let mut graph = Self::default();
        graph.tensors[Operand::WORKSPACE] = Some(Tensor::new(DType::F32, Scope::Element, Usage::Weight));
        for (output, plane) in outputs {
            let subtotals = graph.add(Node::Field(Operand::WORKSPACE, plane as u16));
            graph.tensors[output] = self.tensors[output];
            graph.results.push((output, subtotals));
        }
        graph
    }

    /// The same, with each element reading for itself what its set shares.
    fn without_sets(mut self) -> Self {
        self.tensors.iter_mut().filter_map(|(_, tensor)| tensor.as_mut()).for_each(|it| it.scope = Scope::Element);
        self.pruned()
    }
}

impl Tensor {
    fn of_fields(fields: usize, usage: Usage) -> Option<Self> {
        (fields > 0).then_some(Self { dtype: DType::F32, scope: Scope::Set, usage, fields: fields as u16 })
    }
}
