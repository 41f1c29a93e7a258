//! The forward kernel: moments from a [`Source`], to a [`Sink`].

use super::Family;
use crate::parts::{Chunk, Context, Epilogue, Normalizer, Peers, Statistics, Sums, Sweep, measure};
use crate::{Sink, Source};

pub(super) fn forward<'k>(cx: &'k Context<'k>, family: &impl Family<'k>) {
    let (k, source, owner) = (cx.k, cx.variant.source, family.owner());
    let tile_of = |chunk| family.tile(chunk);
    let sweep = Sweep::new(cx, &tile_of);
    let peers = Peers::greet(owner);
    sweep.prefetch();
    cx.await_prior_launch();

    let reduce = |runs: &[Sums<'k>]| {
        k.section("reduce");
        let whole = (sweep.pieces.constant() == Some(1)).then(|| cx.set_len().to_f32());
        let sums = family.collect(runs, whole);
        peers.merge(&sweep, sums)
    };
    let gather = || -> Sums {
        k.section("gather");
        owner.gather_earlier()
    };

    if cx.variant.sink != Sink::Normalize {
        let sums = if source == Source::Measure { reduce(&measure(cx, &sweep, family.run()).0) } else { gather() };
        k.section("store");
        return match cx.variant.sink {
            Sink::Partials => owner.store_partial(sweep.piece, sweep.pieces, sums),
            _ => owner.store_moments(sweep.piece, sums),
        };
    }

    let mut epilogue = Epilogue::start(cx, &sweep);
    let (statistics, last) = if source == Source::Measure {
        let (runs, last) = measure(cx, &sweep, family.run());
        epilogue.anticipate(&sweep);
        let sums = reduce(&runs);
        k.section("statistics");
        (Statistics::of(sums), last)
    } else {
        k.section("load");
        let last = Chunk::load(&sweep.last_tile());
        (if source == Source::Partials { Statistics::of(gather()) } else { owner.given() }, last)
    };
    let own = statistics.normalizer(owner, sweep.piece);
    let normalizers: Vec<_> = family.distribute(own.fields()).into_iter().map(Normalizer::from).collect();
    epilogue.finish(&sweep, owner, &normalizers, &last);
}
