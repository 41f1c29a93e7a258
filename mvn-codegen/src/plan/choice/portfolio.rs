//! Picks a few candidates that between them are nearly the quickest in every cell, since each costs a compilation.
//!
//! A macro's plan is made again when its kernels are loaded, perhaps on another machine. So the planner keeps to
//! arithmetic whose results IEEE 754 fixes, and has no logarithms.

/// How much more a loss counts for being large: one of 25% counts double.
const AVERSION: f64 = 4.0;

/// No loss is worse than this, but for having no candidate at all.
const WORST_LOSS: f64 = 100.0;
const NO_CANDIDATE: f64 = 1e6;

/// Each cell's times, by candidate, as what each loses against the quickest.
pub(super) fn losses(times: &[f64]) -> Vec<f64> {
    let least = times.iter().copied().fold(f64::INFINITY, f64::min);
    let loss = |&time: &f64| {
        let excess = time / least - 1.0;
        if time.is_finite() { (excess * (1.0 + AVERSION * excess)).min(WORST_LOSS) } else { f64::INFINITY }
    };
    times.iter().map(loss).collect()
}

/// The candidate for each cell, from each cell's `losses`; `None` if it has none. Every candidate that is picked
/// lowers the mean loss by at least its `price`.
pub(super) fn pick(losses: &[Vec<f64>], price: f64) -> Vec<Option<usize>> {
    let (count, price) = (losses.first().map_or(0, Vec::len), price * losses.len() as f64);
    let least = |cell: &[f64], picked: &[usize]| picked.iter().map(|&it| cell[it]).fold(NO_CANDIDATE, f64::min);
    // The candidate that gains most beside these, if it is worth its price.
    let best_beside = |picked: &[usize]| {
        let mut gains = vec![0.0; count];
        for cell in losses {
            let least = least(cell, picked);
            gains.iter_mut().zip(cell).for_each(|(gain, loss)| *gain += (least - loss).max(0.0));
        }
        (0..count).rev().max_by(|&a, &b| gains[a].total_cmp(&gains[b])).filter(|&best| gains[best] >= price)
    };
    let mut picked = Vec::new();
    while let Some(best) = best_beside(&picked) {
        picked.push(best);
    }
    // The first picks were compromises, so each is made again now that the others are known.
    for _ in 0..picked.len() {
        picked.remove(0);
        picked.extend(best_beside(&picked));
    }
    let of_cell = |cell: &Vec<f64>| {
        picked.iter().copied().filter(|&it| cell[it].is_finite()).min_by(|&a, &b| cell[a].total_cmp(&cell[b]))
    };
    losses.iter().map(of_cell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: f64 = f64::INFINITY;

    fn picks(times: &[&[f64]], price: f64) -> Vec<Option<usize>> {
        pick(&times.iter().map(|cell| losses(cell)).collect::<Vec<_>>(), price)
    }

    #[test]
    fn a_candidate_is_picked_only_if_it_gains_its_price() {
        let times: &[&[f64]] = &[&[10.0, 10.1], &[10.4, 10.0]];
        assert_eq!(picks(times, 0.001), [Some(0), Some(1)]);
        assert_eq!(picks(times, 0.01), [Some(1), Some(1)]);
    }

    #[test]
    fn a_cell_gets_a_candidate_at_any_price_if_it_has_one() {
        assert_eq!(picks(&[&[1.0, NONE], &[NONE, 900.0], &[NONE, NONE]], 10.0), [Some(0), Some(1), None]);
    }

    #[test]
    fn a_compromise_gives_way_to_those_that_make_it_needless() {
        assert_eq!(picks(&[&[11.0, 10.0, 20.0], &[11.0, 20.0, 10.0]], 0.01), [Some(1), Some(2)]);
    }
}
