//! The shapes of the sweep.

use mvn_runtime::DType;

use crate::suite::Case;

/// The hidden sizes and head widths of well-known models, besides powers of two.
pub const HIDDEN_SIZES: [usize; 26] = [
    12, 24, 40, 80, 96, 160, 192, 320, 384, 576, 640, 768, 1152, 1280, 1536, 1600, 2304, 2560, 2880, 3072, 3584, 5120,
    6144, 7168, 12288, 18432,
];

/// Channels and image side of each GroupNorm in Stable Diffusion's UNet and VAE, for images of 512 and 1024 pixels.
const FEATURE_MAPS: [(usize, usize); 34] = [
    (320, 32),
    (320, 64),
    (320, 128),
    (640, 16),
    (640, 32),
    (640, 64),
    (640, 128),
    (960, 32),
    (960, 64),
    (960, 128),
    (1280, 8),
    (1280, 16),
    (1280, 32),
    (1280, 64),
    (1920, 16),
    (1920, 32),
    (1920, 64),
    (2560, 8),
    (2560, 16),
    (2560, 32),
    (512, 64),
    (512, 128),
    (512, 256),
    (512, 512),
    (256, 128),
    (256, 256),
    (256, 512),
    (256, 1024),
    (128, 256),
    (128, 512),
    (128, 1024),
    (320, 96),
    (640, 48),
    (1280, 24),
];

/// More than this does not fit the timer's memory.
const MOST_BYTES: u64 = 640 << 20;

pub fn all() -> Vec<Case> {
    let mut cases: Vec<_> = [DType::F16, DType::BF16, DType::F32].into_iter().flat_map(rows).chain(groups()).collect();
    cases.retain(|case| case.bytes() <= MOST_BYTES);
    cases
}

/// Powers of two with their neighbours, a prime and a round number between each two, and hidden sizes.
pub fn lengths() -> Vec<usize> {
    let is_prime = |n: &usize| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let around = |power: usize| {
        let prime = (power * 11 / 8..).find(is_prime).unwrap_or(power);
        [power - 1, power, power + 1, prime, power / 4 * 7]
    };
    let mut lengths: Vec<_> = (3..=20).map(|log| 1 << log).flat_map(around).chain(HIDDEN_SIZES).collect();
    lengths.retain(|len| (8..=1 << 20).contains(len));
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

fn rows(dtype: DType) -> Vec<Case> {
    let mut cases = Vec::new();
    for len in lengths() {
        // The smallest tensor that is judged is the hardest, since a last, part-filled wave of blocks weighs most there.
        let filling = |megabytes: usize| (megabytes << 20).div_ceil(len * dtype.bytes());
        let mut counts = vec![1, 16, 256, filling(4), filling(32), filling(45), filling(128)];
        counts.retain(|&count| count <= filling(128));
        counts.sort_unstable();
        counts.dedup();
        cases.extend(counts.iter().map(|&count| Case::rows("layer", dtype, count, len)));
        cases.push(Case::rows("rms", dtype, filling(32), len));
    }
    cases
}

fn groups() -> impl Iterator<Item = Case> {
    let batches = |(channels, side)| [1, 2, 3, 4, 6, 8, 12, 16].map(|batch| [batch, channels, side, side]);
    let layouts = |shape| ["nchw", "nhwc"].map(|layout| Case::groups(DType::F16, shape, layout));
    FEATURE_MAPS.into_iter().flat_map(batches).flat_map(layouts)
}
