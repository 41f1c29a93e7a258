//! A plan as text for people to read.

use std::fmt::Write;

use super::{Call, Calls, Plan, Route};
use crate::ptx::{Verified, print_module};
use crate::schedule::{PARTIAL_BYTES, Slot};
use crate::{MAX_SPAN, Operand, Problem, SpecError, Variant};

impl Plan {
    /// One module with every kernel, under comments that say which call launches what.
    pub fn ptx(&self, problem: &Problem) -> String {
        self.module(problem, &self.variants.iter().map(Variant::generate).collect::<Vec<_>>())
    }

    pub(super) fn module(&self, problem: &Problem, kernels: &[Verified]) -> String {
        let comments: String = self.describe(problem, kernels).lines().map(|line| format!("// {line}\n")).collect();
        format!("{comments}\n{}", print_module(self.sm, kernels))
    }

    /// The launches of a call with the layout's own sizes, and then every route.
    pub fn describe(&self, problem: &Problem, kernels: &[Verified]) -> String {
        let mut text = String::new();
        if let Some(sizes) = problem.own_sizes() {
            let mut call = Call { addresses: Default::default(), sizes, epsilon: 0.0, alpha: 0.0 };
            call.addresses[Operand::WORKSPACE] = PARTIAL_BYTES;
            let outcome = self.dispatch::<SpecError>(&call, |variant, [x, y], _| {
                let kernel = &kernels[variant];
                let (name, threads, shared) = (&kernel.name, kernel.threads, kernel.shared_bytes);
                let _ =
                    writeln!(text, "launch {name}: grid ({x}, {y}, 1), block ({threads}, 1, 1), shared {shared} bytes");
                Ok(())
            });
            let _ = match outcome {
                Ok(()) => writeln!(text, "count {}, workspace {} bytes", sizes.count, self.workspace_bytes(sizes)),
                Err(error) => writeln!(text, "{error}"),
            };
        }
        for route in &self.routes {
            let names: Vec<_> = route.launches.iter().map(|launch| kernels[launch.variant].name.as_str()).collect();
            let _ = writeln!(text, "{}: {}", route.conditions(self), names.join(", then "));
        }
        text
    }
}

impl Route {
    fn conditions(&self, plan: &Plan) -> String {
        let name = |tensor| plan.variants[self.launches[0].variant].param(Slot::Tensor(tensor)).name;
        let aligned: Vec<_> = self.alignments.iter().map(|&(tensor, _)| name(tensor)).collect();
        let Calls { samples, lengths, limits_sums } = &self.calls;
        let count = if plan.measures.per_count.constant().is_some() { "count" } else { "count * len" };
        let (least_len, most_len) = (self.len.min.max(*lengths.start()), self.len.max.min(*lengths.end()));
        let conditions = [
            (*samples.start() > 0, format!("{count} >= {}", samples.start())),
            (*samples.end() < u64::MAX, format!("{count} <= {}", samples.end())),
            (least_len > 0, format!("len >= {least_len}")),
            (most_len < MAX_SPAN, format!("len <= {most_len}")),
            (*limits_sums, "the sums fit".to_owned()),
            (plan.workspace_is_optional && self.has_workspace, "there is a workspace".to_owned()),
            (self.len.multiple > 1, format!("len % {} == 0", self.len.multiple)),
            (!aligned.is_empty(), format!("{} aligned", aligned.join(", "))),
        ];
        let conditions: Vec<_> = conditions.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect();
        if conditions.is_empty() { "otherwise".to_owned() } else { format!("if {}", conditions.join(" and ")) }
    }
}
