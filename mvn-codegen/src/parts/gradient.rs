//! The backward formulas, for one tile. With u = z·scale + bias, du = dy·activation′(u) and g = du·scale:
//!
//! ```text
//! dscale = Σ du·z      dbias = Σ du      dx = rstd·(g − mean(g) − z·mean(g·z)) + dsum
//! ```
//!
//! With ε outside, the last term in the bracket is also divided by rms(z), which is the deviation times rstd.

use super::activation::{derivative, derivative_overflows};
use super::packed::Packed;
use super::tile::Fetched;
use super::{Chunk, Context, Sums, Tile};
use crate::Role;
use crate::ptx::F32;

/// What the gradients need of one element. Where it is masked, du and g are 0.
#[derive(Clone, Copy)]
pub(crate) struct Term<'k> {
    z: F32<'k>,
    g: F32<'k>,
    rstd: F32<'k>,
    du: F32<'k>,
    /// z as it was multiplied by the scale.
    scaled: F32<'k>,
}

impl<'k> Term<'k> {
    /// Adds the element's share of dscale or dbias.
    pub fn add_to(self, role: Role, sum: F32<'k>) -> F32<'k> {
        if role == Role::Dscale { self.du.mul_add(self.scaled, sum) } else { self.du + sum }
    }
}

pub(crate) struct Gradient<'k> {
    tile: Tile<'k>,
    /// For each spot.
    pub terms: Vec<Vec<Term<'k>>>,
}

impl<'k> Gradient<'k> {
    pub fn of(tile: &Tile<'k>, chunk: &Chunk<'k>) -> Self {
        let (cx, flags, slope) = (tile.cx, tile.cx.spec.flags, derivative(tile.cx));
        let inputs = [(Role::GivenMean, 0.0), (Role::GivenRstd, 1.0), (Role::Scale, 1.0), (Role::Bias, 0.0)];
        let inputs = inputs.map(|(role, absent)| (tile.fetch(role).map(Fetched::arrived), absent));
        // A masked x reads as 0, so its z is −mean·rstd. That would count in Σz², or overflow and make a NaN of 0·∞.
        let overflows = flags.round_before_scale || derivative_overflows(cx);
        let masks_z = flags.mean && (flags.epsilon_outside || overflows);
        let of_spot = |(spot, dy): (usize, &Packed<'k>)| {
            let [mean, rstd, scale, bias] =
                inputs.each_ref().map(|(loaded, absent)| tile.floats_or(loaded, spot, *absent));
            let values = chunk.values.get(spot).map_or_else(|| tile.floats_or(&None, spot, 0.0), Packed::floats);
            let mean =
                mean.into_iter().map(|mean| if masks_z { tile.spots[spot].counted.select(mean, 0.0) } else { mean });
            let z: Vec<_> =
                values.into_iter().zip(mean).zip(&rstd).map(|((s, mean), &rstd)| (s - mean) * rstd).collect();
            let scaled =
                if flags.round_before_scale { Packed::round(cx.dtype(Role::X), &z).floats() } else { z.clone() };
            let term = |(element, dy): (usize, F32<'k>)| {
                let scale = scale[element] + f32::from_bits(flags.scale_offset);
                let du = dy * slope(scaled[element].mul_add(scale, bias[element]));
                Term { z: z[element], g: du * scale, rstd: rstd[element], du, scaled: scaled[element] }
            };
            dy.floats().into_iter().enumerate().map(term).collect()
        };
        Self { tile: tile.clone(), terms: chunk.dy.iter().enumerate().map(of_spot).collect() }
    }

    /// Σz², Σg and Σg·z for each `run` elements of a vector, in the places of the count, the sum and the squares.
    pub fn sums(&self, run: usize) -> Vec<Sums<'k>> {
        let cx = self.tile.cx;
        let of_run = |position: usize| {
            let add = |sums: Sums<'k>, terms: &Vec<Term<'k>>| {
                let terms = &terms[position * run..][..run];
                let dot = |start, factor: fn(&Term<'k>) -> F32<'k>| {
                    terms.iter().fold(start, |sum, term| factor(term).mul_add(term.z, sum))
                };
                Sums {
                    count: dot(sums.count, |term| term.z),
                    sum: terms.iter().fold(sums.sum, |sum, term| sum + term.g),
                    squares: dot(sums.squares, |term| term.g),
                    ..sums
                }
            };
            self.terms.iter().fold(Sums::empty(cx.k), add).trimmed(cx)
        };
        (0..cx.schedule.width as usize / run).map(of_run).collect()
    }

    /// From a whole set's sums, what is added to g: a constant, and a factor of z.
    pub fn corrections(cx: &Context<'k>, sums: Sums<'k>) -> [F32<'k>; 3] {
        let (flags, share) = (cx.spec.flags, cx.set_len().to_f32().recip());
        let mut of_z = sums.squares * -share;
        if flags.variance && flags.epsilon_outside {
            let spread = (sums.count * share).sqrt();
            of_z = spread.bits().is_not_below(1).select(of_z / spread, 0.0);
        }
        [sums.sum * -share, of_z, cx.k.constant(0.0)]
    }

    /// `corrections` has one entry for each run of a vector.
    pub fn store_dx(&self, corrections: &[[F32<'k>; 3]]) {
        let (tile, [dsum]) = (&self.tile, self.tile.load([Role::Dsum]));
        let of_spot = |(spot, terms): (usize, &Vec<Term<'k>>)| {
            let dx = |(element, (term, dsum)): (usize, (&Term<'k>, F32<'k>))| {
                let [constant, of_z, _] = corrections[element * corrections.len() / terms.len()];
                term.z.mul_add(of_z, term.g + constant).mul_add(term.rstd, dsum)
            };
            let dx: Vec<_> = terms.iter().zip(tile.floats_or(&dsum, spot, 0.0)).enumerate().map(dx).collect();
            Packed::round(tile.cx.dtype(Role::Dx), &dx)
        };
        tile.store(Role::Dx, &self.terms.iter().enumerate().map(of_spot).collect::<Vec<_>>());
    }
}
