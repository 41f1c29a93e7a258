//! Merges the moments of shards, in their order, with one thread for each set.

use crate::Role;
use crate::parts::{Context, Moments};

pub(super) fn merge<'k>(cx: &'k Context<'k>, shards: u64) {
    let k = cx.k;
    let (set, sets) = (cx.block * u64::from(k.threads()) + cx.thread, cx.units());
    cx.await_prior_launch();
    k.when(set.less_than(sets), || {
        k.section("merge");
        let [count, mean, m2] = [(); 3].map(|()| k.constant(0.0f64).variable());
        k.count_to(k.index(shards), |shard| {
            let next = Moments::load(
                cx.element(Role::Shards.into(), &[]) + (shard * sets + set) * Moments::BYTES,
                k.constant(true),
            );
            k.when(k.constant(0.0f64).less_than(next.count), || {
                let (total, gap) = (count + next.count, next.mean - mean);
                let step = gap * (next.count / total);
                m2.assign((step * count).mul_add(gap, m2 + next.m2));
                mean.assign(mean + step);
                count.assign(total);
            });
        });
        Moments { count, mean, m2 }
            .store(cx.element(Role::Moments.into(), &[]) + set * Moments::BYTES, k.constant(true));
    });
}
