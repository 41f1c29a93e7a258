//! Which buffers of a formula's raw launch may share memory.

use mvn_runtime::DType::F32;
use mvn_runtime::cuda::{self, Raw};
use mvn_runtime::{Args, Error, Flaw, Formula, Layout, Norm};

use crate::harness::{Counts, with_stand_in};

/// The stand-in touches no memory, so any address will do.
const START: u64 = 1 << 20;

/// x, q and k have four rows of 64 elements. Each starts at its number of bytes, and has its pitch in elements.
fn launch(places: [(u64, usize); 3]) -> Result<(), Error> {
    let formula: Formula = "q = rms(x); k = norm(x)".parse().unwrap();
    let strided = |layout: Layout, (name, (_, pitch))| layout.strides_of(name, &[pitch, 1]);
    let layout = ["x", "q", "k"].into_iter().zip(places).fold(Layout::default().input("x", F32, &[4, 64]), strided);
    let prepared = Norm::layer().formula(&formula).prepare(&cuda::open(0)?, &layout)?;
    let [x, q, k] = places.map(|(bytes, pitch)| Raw::<f32>::new(START + bytes, 3 * pitch + 64));
    let before = Counts::now().launches;
    // SAFETY: the stand-in runs no kernel.
    let outcome = unsafe {
        prepared.launch_raw(std::ptr::null_mut(), Args::of(&formula).input("x", x).output("q", q).output("k", k))
    };
    assert_eq!(Counts::now().launches > before, outcome.is_ok());
    outcome
}

#[test]
fn columns_of_one_buffer_may_lie_side_by_side_and_must_not_meet() {
    with_stand_in(&[], || {
        let refused = |name: &str, flaw| Err(Error::Argument { name: name.to_owned(), flaw });
        let overlaps = |name, other: &str| refused(name, Flaw::Overlap { other: other.to_owned() });
        assert_eq!(launch([(0, 192), (256, 192), (512, 192)]), Ok(()));
        assert_eq!(launch([(512, 192), (512, 192), (0, 192)]), Ok(()));
        assert_eq!(launch([(0, 192), (256 + 768, 192), (512, 192)]), Ok(()));
        assert_eq!(launch([(0, 192), (252, 192), (512, 192)]), overlaps("q", "x"));
        assert_eq!(launch([(0, 192), (256, 192), (516, 192)]), overlaps("k", "x"));
        assert_eq!(launch([(0, 192), (256, 192), (256, 192)]), overlaps("k", "q"));
        assert_eq!(launch([(0, 192), (768, 192), (512, 192)]), overlaps("q", "x"));
        assert_eq!(launch([(0, 192), (256, 128), (4096, 192)]), overlaps("q", "x"));
        assert_eq!(launch([(0, 192), (0, 128), (4096, 192)]), refused("q", Flaw::NotInPlace { input: "x".into() }));
        let misaligned = Flaw::Misaligned { address: START + 4098, dtype: F32 };
        assert_eq!(launch([(0, 192), (256, 192), (4098, 192)]), refused("k", misaligned));
    });
}

#[test]
fn no_output_may_lie_among_the_saved_values_of_a_set() {
    with_stand_in(&[], || {
        let formula: Formula = "y = norm(x); m = mean(x)".parse().unwrap();
        let layout = Layout::default().input("x", F32, &[4, 64]).strides_of("m", &[4, 1]).saved();
        let prepared = Norm::layer().formula(&formula).prepare(&cuda::open(0).unwrap(), &layout).unwrap();
        let at = |bytes| Raw::<f32>::new(START + bytes, 256);
        let args = Args::of(&formula).input("x", at(0)).output("y", at(1024)).output("saved", at(2048));
        // SAFETY: the stand-in runs no kernel.
        let outcome = unsafe { prepared.launch_raw(std::ptr::null_mut(), args.output("m", at(2052))) };
        assert!(matches!(outcome, Err(Error::Argument { flaw: Flaw::Overlap { .. }, .. })), "{outcome:?}");
    });
}
