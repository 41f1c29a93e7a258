//! *Specimens*: a small case for each kind of kernel. Every size is ragged: no team, block, strip or trip is quite full.

use mvn_runtime::{DType, Role};

use crate::number::FLOATS;
use crate::{Bend, Case, Sets};

/// The specimens, with x and y of this type and no other tensor. Sets have an even length unless their name is odd.
pub fn all(dtype: DType) -> Vec<Case> {
    let rows = |name, shape: &[usize]| Case::layer(name, dtype, shape);
    let nhwc = |name, shape: &[usize], groups| Case::interleaved(name, dtype, shape, groups);
    let axes = |name, shape: &[usize], axes: &[isize]| Case::new(name, dtype, shape, Sets::Axes(axes.to_vec()));
    let looping = |cluster, stash| Bend::Looping { cluster, stash };
    let specimens = [
        (rows("aligned rows", &[3, 3, 200]), Bend::AsForBatch(1 << 20)),
        (rows("wide rows", &[3, 1, 1528]), Bend::None),
        (rows("odd peeled rows", &[3, 3, 333]), Bend::None),
        (Case { batch_invariant: true, ..rows("odd shifted rows", &[3, 3, 333]) }, Bend::None),
        (rows("odd staged rows", &[7, 11, 37]), Bend::Staged),
        (rows("narrow rows", &[5, 7, 6]), Bend::None),
        (axes("segmented rows", &[2, 5, 3, 40], &[1, 3]).padded(Role::X, 8), Bend::None),
        (rows("strided rows", &[3, 3, 50]).strides(Role::X, &[530, 170, 3]), Bend::None),
        (Case::planar("planar groups", dtype, &[2, 12, 49], 2), Bend::None),
        (rows("cluster rows", &[2, 1, 1928]), Bend::Cluster(4)),
        (rows("odd stashed cluster rows", &[2, 1, 7001]), looping(3, 1)),
        (Case { batch_invariant: true, ..rows("odd shifted streaming rows", &[2, 1, 2501]) }, looping(1, 0)),
        (rows("stashed rows", &[2, 1, 2600]), looping(1, 2)),
        (rows("streaming rows", &[2, 1, 2600]), looping(1, 0)),
        (rows("split rows", &[2, 1, 4200]), Bend::Split),
        (rows("odd split rows", &[2, 1, 3301]), Bend::Split),
        (rows("odd cooperative rows", &[5, 1, 2601]), Bend::Cooperative),
        (nhwc("interleaved groups", &[2, 18, 120], 12), Bend::None),
        (axes("interleaved axis", &[2, 22, 88], &[1]), Bend::None),
        (nhwc("interleaved cluster", &[2, 90, 40], 4), Bend::Cluster(2)),
        (nhwc("interleaved stash", &[2, 134, 24], 6), looping(1, 1)),
        (nhwc("interleaved stashed cluster", &[2, 350, 24], 2), looping(2, 1)),
        (nhwc("interleaved split", &[2, 270, 24], 24), Bend::Split),
        (nhwc("interleaved cooperative", &[5, 430, 24], 6), Bend::Cooperative),
        (nhwc("folded", &[2, 104, 3], 3), Bend::None),
        (nhwc("folded split", &[2, 1080, 6], 2), Bend::Split),
    ];
    specimens.into_iter().map(|(case, bend)| Case { bend, ..case }).collect()
}

/// The same with a scale, a bias and every gradient, and the specimens that only the backward step has.
pub fn backward(dtype: DType) -> Vec<Case> {
    let rows = |name, shape: &[usize]| Case::layer(name, dtype, shape);
    let modulated = |case: Case| case.per_sample(Role::Scale).per_sample(Role::Bias);
    let in_turns = [
        rows("short rows in turns", &[211, 1, 24]).affine(),
        rows("wide rows in turns", &[7, 1, 1528]).affine(),
        Case { block: Some(256), ..rows("teams of warps in turns", &[13, 1, 1000]).affine() },
        modulated(rows("rows in inner turns", &[2, 19, 200])),
        modulated(rows("wide rows in inner turns", &[1, 7, 1000])),
        rows("sliced rows in turns", &[5, 5, 136]).affine().strides(Role::X, &[816, 136, 1]),
        Case::planar("planes in turns", dtype, &[7, 6, 64], 2).affine(),
        Case::planar("7 by 7 planes in turns", dtype, &[19, 12, 49], 2).affine(),
        Case::interleaved("interleaved groups in turns", dtype, &[5, 10, 120], 12).affine(),
        channel_axis("channel axis in turns", dtype, &[5, 22, 56]),
    ];
    let in_turns = in_turns.map(|case| Case { bend: Bend::InTurns, ..case });
    let folded = [("folded stash", 1), ("folded stashed cluster", 2)].map(|(name, cluster)| Case {
        bend: Bend::Looping { cluster, stash: 1 },
        ..Case::interleaved(name, dtype, &[2, 1400, 3], 3)
    });
    all(dtype).into_iter().chain(folded).map(Case::affine).chain(in_turns).map(Case::backward).collect()
}

/// LayerNorm over axis 1 of three, with a scale and a bias along it.
pub fn channel_axis(name: &str, dtype: DType, shape: &[usize]) -> Case {
    let case = Case::new(name, dtype, shape, Sets::Axes(vec![1]));
    case.tensor(Role::Scale, dtype, &[shape[1], 1]).tensor(Role::Bias, dtype, &[shape[1], 1])
}

/// The specimen of this name.
pub fn named(name: &str, dtype: DType) -> Case {
    all(dtype).into_iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no specimen `{name}`"))
}

/// The specimens in every type.
pub fn in_every_type() -> Vec<Case> {
    FLOATS.into_iter().flat_map(all).collect()
}

/// Each specimen once, with the types taking turns from `turn` on.
pub fn in_some_type(turn: usize) -> Vec<Case> {
    cycling_types(turn, all)
}

/// The same for any list of specimens.
pub fn cycling_types(turn: usize, specimens: fn(DType) -> Vec<Case>) -> Vec<Case> {
    let typed = FLOATS.map(specimens);
    (0..typed[0].len()).map(|specimen| typed[(specimen + turn) % typed.len()][specimen].clone()).collect()
}
