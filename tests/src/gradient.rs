//! The gradients of options in naive f64. The tests check these formulas by finite differences.

use std::collections::BTreeMap;

use mvn_runtime::{Activation, DType, Role};

use crate::formula::Function;
use crate::judge::Read;
use crate::number::round;
use crate::oracle::{Moments, adder};
use crate::terms::{Bound, Factor, LONG_SET, Total};
use crate::{Case, Verdict, Walks};

/// What the backward step can write.
pub const GRADIENTS: [Role; 3] = [Role::Dx, Role::Dscale, Role::Dbias];

/// A few roundings in f32. A z this close to a kink, or to a tie of round before scale, may fall on either side.
const DOUBT: f64 = 1.0 / (1 << 22) as f64;

/// Each gradient that a case asks for, by offset.
pub type Gradients = BTreeMap<Role, Vec<Total>>;

/// The exact gradients. `read` gives the inputs.
pub fn gradients(case: &Case, walks: &Walks, read: Read) -> Gradients {
    nudged(case, walks, read, 0.0)
}

/// The mean and the rstd that the forward step saves for a set.
pub(crate) fn saved(case: &Case, walks: &Walks, set: usize, read: Read) -> [(Role, f64); 2] {
    let moments = Operands::of(case, walks, set, read).moments;
    [(Role::GivenMean, moments.mean), (Role::GivenRstd, moments.rstd(case))]
}

/// One set's values, by position.
struct Operands {
    s: Vec<f64>,
    moments: Moments,
}

impl Operands {
    fn of(case: &Case, walks: &Walks, set: usize, read: Read) -> Self {
        let ([x, residual], add) = ([Role::X, Role::Residual].map(|role| members(walks, role, set, read)), adder(case));
        let s: Vec<_> = (0..walks[&Role::X].len).map(|at| add(x(at).expect("x is an input"), residual(at))).collect();
        Self { moments: Moments::measure(case, s.len(), |member| s[member]).0, s }
    }

    /// Further than 10 deviations from 0, the mean's rounding is not the backward step's error.
    fn mean(&self) -> f64 {
        let Moments { mean, .. } = self.moments;
        if mean.abs() <= 10.0 * self.moments.deviation() { mean } else { round(DType::F32, mean) }
    }
}

fn members(walks: &Walks, role: Role, set: usize, read: Read) -> impl Fn(usize) -> Option<f64> {
    let place = walks.get(&role).map(|walk| walk.set(set));
    move |member| read(role, place.as_ref()?(member).offset)
}

/// The gradients, with each z moved by the share `nudge` where it decides a side.
fn nudged(case: &Case, walks: &Walks, read: Read, nudge: f64) -> Gradients {
    let blank = |role| Some((role, vec![Total::default(); walks.get(&role)?.span()]));
    let mut gradients: Gradients = GRADIENTS.into_iter().filter_map(blank).collect();
    for set in 0..walks[&Role::X].sets {
        for (role, terms) in GRADIENTS.into_iter().zip(terms(case, walks, set, read, nudge)) {
            let Some(totals) = gradients.get_mut(&role) else { continue };
            let place = walks[&role].set(set);
            (0..).zip(terms).for_each(|(member, terms)| totals[place(member).offset] += terms);
        }
    }
    gradients
}

/// A set's terms of dx, dscale and dbias, member by member.
fn terms(case: &Case, walks: &Walks, set: usize, read: Read, nudge: f64) -> [Vec<Total>; 3] {
    let operands = Operands::of(case, walks, set, read);
    let [scale, bias, dy, dsum] =
        [Role::Scale, Role::Bias, Role::Dy, Role::Dsum].map(|role| members(walks, role, set, read));
    let (mean, rstd, n) = (operands.mean(), operands.moments.rstd(case), operands.s.len() as f64);
    let z: Vec<_> = operands.s.iter().map(|s| (s - mean) * rstd).collect();

    let (mut dz, mut dscale, mut dbias) = (Vec::new(), Vec::new(), Vec::new());
    for (member, &z) in z.iter().enumerate() {
        let (scale, bias) = (scale(member).unwrap_or(1.0) + f64::from(case.scale_offset), bias(member).unwrap_or(0.0));
        let moved = z + nudge * (z.abs() + (mean * rstd).abs());
        let [z, moved] = if case.round_before_scale { [round(case.dtype(Role::X), moved); 2] } else { [z, moved] };
        let du = dy(member).expect("dy is an input") * slope(case, z * scale + bias, moved * scale + bias > 0.0);
        dz.push(du * scale);
        dscale.push(Total::term(du) * Factor { magnitude: 1.0 + z.abs(), ..Factor::exactly(z) });
        dbias.push(Total::term(du));
    }

    let through_mean = if case.mean { -rstd * dz.iter().sum::<f64>() / n } else { 0.0 };
    let along_z = dz.iter().zip(&z).map(|(dz, z)| dz * z).sum::<f64>() / n;
    let deviation = (z.iter().map(|z| z * z).sum::<f64>() / n).sqrt() / rstd;
    let through_variance = |z: f64| match (case.variance, case.epsilon_outside) {
        (true, false) => -z * along_z * rstd,
        (true, true) if deviation != 0.0 => -z * along_z / deviation,
        _ => 0.0,
    };
    let dx = |at: usize| [rstd * dz[at], through_mean, through_variance(z[at]), dsum(at).unwrap_or(0.0)];
    [(0..z.len()).map(|at| dx(at).into_iter().map(Total::term).sum()).collect(), dscale, dbias]
}

/// The activation's derivative at `v`, on the given side of a kink.
fn slope(case: &Case, v: f64, is_right: bool) -> f64 {
    let alpha = |default: f32| f64::from(case.alpha.unwrap_or(default));
    match case.activation {
        None => 1.0,
        Some(Activation::Relu | Activation::LeakyRelu | Activation::Elu) if is_right => 1.0,
        Some(Activation::Relu) => 0.0,
        Some(Activation::LeakyRelu) => alpha(0.01),
        Some(Activation::Elu) => alpha(1.0) * v.exp(),
        Some(Activation::Silu) => Function::Silu.slope(v),
        Some(Activation::Gelu) => Function::Gelu.slope(v),
        Some(Activation::GeluTanh) => Function::GeluTanh.slope(v),
        Some(Activation::Sigmoid) => Function::Sigmoid.slope(v),
        Some(Activation::Tanh) => Function::Tanh.slope(v),
        Some(other) => unimplemented!("the oracle has no {other}"),
    }
}

/// Holds each gradient to the bound on its L2 error.
pub(crate) fn judge(case: &Case, walks: &Walks, read: Read) -> Verdict {
    let kinked = matches!(case.activation, Some(Activation::Relu | Activation::LeakyRelu | Activation::Elu));
    let nudges = [-DOUBT, DOUBT].into_iter().filter(|_| kinked || case.round_before_scale);
    let sides: Vec<_> = nudges.map(|nudge| nudged(case, walks, read, nudge)).collect();
    for (role, exact) in gradients(case, walks, read) {
        let walk = &walks[&role];
        let bound = Bound { dtype: walk.dtype, is_summed: role != Role::Dx && exact.len() != case.elements() };
        let element = |offset: usize| {
            let mut total = exact[offset];
            total.doubt = sides.iter().map(|side| (side[&role][offset].value - total.value).abs()).sum();
            (offset, read(role, offset).expect("it is an output"), total)
        };
        bound.hold(walk.offsets().map(element)).map_err(|wrong| format!("{role}{wrong}"))?;
        for set in (0..walk.sets).filter(|_| role == Role::Dx && walk.len >= LONG_SET) {
            let elements = (0..walk.len).map(walk.set(set)).map(|at| element(at.offset));
            bound.hold(elements).map_err(|wrong| format!("{role}{wrong}, in set {set}"))?;
        }
    }
    Ok(())
}
