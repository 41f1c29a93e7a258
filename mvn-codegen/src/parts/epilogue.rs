//! From the values and their sets' statistics to the stored outputs.

use super::activation::activation;
use super::packed::Packed;
use super::tile::Fetched;
use super::{Chunk, Context, Normalizer, Owner, Spot, Sweep, Tile, tree};
use crate::Role;
use crate::ptx::{F32, Opcode};

const AFFINE: [Role; 2] = [Role::Scale, Role::Bias];

/// Lifts a quantization scale whose reciprocal would overflow.
const BOOST: f32 = (1u128 << 64) as f32;

/// Scale and bias, where they were read ahead of need.
type Early<'k> = [Option<Fetched<'k>>; 2];

pub(crate) struct Epilogue<'k> {
    cx: &'k Context<'k>,
    /// What serves every chunk of the block.
    early: Early<'k>,
    /// What serves the last of several.
    early_for_last: Option<Early<'k>>,
    out_scale: Option<F32<'k>>,
}

impl<'k> Epilogue<'k> {
    /// Reads what is worth reading before x.
    pub fn start(cx: &'k Context<'k>, sweep: &Sweep<'k, '_>) -> Self {
        cx.k.section("affine");
        let tile = sweep.last_tile();
        let wanted = |role| tile.is_invariant(role) || (cx.schedule.hints.early_affine && sweep.is_resident());
        let early = AFFINE.map(|role| wanted(role).then(|| tile.fetch(role)).flatten());
        let given = |role| cx.element(role, &[]).load(4, cx.k.constant(true))[0].as_f32();
        Self { cx, early, early_for_last: None, out_scale: cx.spec.has(Role::OutScale).then(|| given(Role::OutScale)) }
    }

    /// A block with steps has registers for weights only after its first pass. They then arrive during the reduction.
    pub fn anticipate(&mut self, sweep: &Sweep<'k, '_>) {
        if self.cx.schedule.hints.early_affine && !sweep.is_resident() {
            self.cx.k.section("affine");
            self.early_for_last = Some(fetch_rest(&sweep.last_tile(), &self.early));
        }
    }

    /// The second pass. `normalizers` has one entry for each run of a vector.
    pub fn finish(&self, sweep: &Sweep<'k, '_>, owner: Owner<'k>, normalizers: &[Normalizer<'k>], last: &Chunk<'k>) {
        let cx = self.cx;
        let row_scale = || cx.spec.has(Role::RowScale).then(|| self.row_scale(sweep, owner, normalizers, last));
        let one = cx.k.constant(1.0);
        let (boost, inverse) = self.out_scale.or_else(row_scale).map_or((one, one), |scale| {
            let boost = scale.abs().less_than(BOOST.recip()).select(cx.k.constant(BOOST), one);
            (boost, (scale * boost).recip())
        });
        let write = |tile: &Tile<'k>, chunk: &Chunk<'k>, early: &Early<'k>| {
            cx.k.section("normalize");
            let round = |values: Vec<F32<'k>>| {
                Packed::round(cx.dtype(Role::Y), &values.into_iter().map(|y| y * boost * inverse).collect::<Vec<_>>())
            };
            let y: Vec<_> = self.results(tile, chunk, early, normalizers).map(round).collect();
            // ptxas moves no load above a store that might alias it, so the stores come last.
            cx.k.section("store");
            if cx.spec.has(Role::Sum) {
                tile.store(Role::Sum, &chunk.values);
            }
            tile.store(Role::Y, &y);
        };
        let usual = |tile: &Tile<'k>, chunk: &Chunk<'k>| write(tile, chunk, &self.early);
        let Some(early) = &self.early_for_last else { return sweep.revisit(last, usual) };
        write(&sweep.last_tile(), last, early);
        sweep.revisit_earlier(last, usual);
    }

    /// The unrounded results at each spot.
    fn results(
        &self,
        tile: &Tile<'k>,
        chunk: &Chunk<'k>,
        early: &Early<'k>,
        normalizers: &[Normalizer<'k>],
    ) -> impl Iterator<Item = Vec<F32<'k>>> {
        let (cx, flags, activate) = (self.cx, self.cx.spec.flags, activation(self.cx));
        let [scale, bias] = fetch_rest(tile, early).map(|fetched| fetched.map(Fetched::arrived));
        chunk.values.iter().enumerate().map(move |(spot, values)| {
            let run = values.len.div_ceil(normalizers.len());
            let normalize = |(element, value): (usize, _)| normalizers[element / run].apply(value);
            let mut z: Vec<_> = values.floats().into_iter().enumerate().map(normalize).collect();
            if flags.round_before_scale {
                z = Packed::round(cx.dtype(Role::X), &z).floats();
            }
            let (scale, bias) = (tile.floats_or(&scale, spot, 1.0), tile.floats_or(&bias, spot, 0.0));
            let result = |((z, scale), bias): ((F32<'k>, F32<'k>), F32<'k>)| {
                let y = activate(z.mul_add(scale + f32::from_bits(flags.scale_offset), bias));
                if flags.nan_to_zero { y.is_nan().select(cx.k.constant(0.0), y) } else { y }
            };
            z.into_iter().zip(scale).zip(bias).map(result).collect()
        })
    }

    /// A pass of its own, which finds and stores the scale that fits the set's largest result into y's type.
    fn row_scale(
        &self,
        sweep: &Sweep<'k, '_>,
        owner: Owner<'k>,
        normalizers: &[Normalizer<'k>],
        last: &Chunk<'k>,
    ) -> F32<'k> {
        let k = self.cx.k;
        // Magnitudes order like their bits, with NaN on top.
        let larger = |a: F32<'k>, b: F32<'k>| a.bits().binary::<u32>(Opcode::MaxU32, b.bits()).as_f32();
        let mut largest = [k.constant(0.0).variable()];
        sweep.revisit(last, |tile, chunk| {
            k.section("range");
            let of_spot = |(values, spot): (Vec<F32<'k>>, &Spot<'k>)| {
                spot.counted.select(tree(&values.into_iter().map(F32::abs).collect::<Vec<_>>(), &larger), 0.0)
            };
            largest[0].assign(
                self.results(tile, chunk, &self.early, normalizers)
                    .zip(&tile.spots)
                    .map(of_spot)
                    .fold(largest[0], larger),
            );
        });
        owner.team.reduce(&mut largest, larger);
        let scale = largest[0] / self.cx.dtype(Role::Y).saturation().unwrap_or(1.0);
        let scale = scale.bits().is_not_below(1).select(scale, 1.0);
        owner.store(Role::RowScale, sweep.piece, scale);
        scale
    }
}

fn fetch_rest<'k>(tile: &Tile<'k>, early: &Early<'k>) -> Early<'k> {
    [0, 1].map(|which| early[which].clone().or_else(|| tile.fetch(AFFINE[which])))
}
