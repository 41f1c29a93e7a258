//! Variants, fields, constants and names.

use std::collections::BTreeMap;

use mvn_runtime::cudarc::driver::DriverError;
use mvn_runtime::cudarc::driver::sys::CUresult;
use mvn_runtime::sim::{Fault, FaultKind, Site, Traffic};
use mvn_runtime::{ANY, Activation, DType, Element, Error, Gpu, Role, SpecError, Step, float8, half};

/// Each variant can be built from exactly these fields.
macro_rules! variants {
    ($enum:ident { $($variant:ident { $($field:tt: $type:ty),* },)+ }) => {
        $(const _: fn() -> $enum = || $enum::$variant { $($field: any::<$type>()),* };)+
    };
}

/// Each field can be read and written.
macro_rules! fields {
    ($struct:ident { $($field:ident: $type:ty),+ }) => {
        $(const _: fn(&mut $struct) -> &mut $type = |it| &mut it.$field;)+
    };
}

fn any<T>() -> T {
    unreachable!("only its type is used")
}

variants! {
    Error {
        Spec { 0: SpecError },
        Missing { role: Role },
        NoWorkspace { needed: u64 },
        Unexpected { role: Role },
        WrongType { role: Role, given: DType, expected: DType },
        TooShort { role: Role, given: u64, needed: u64 },
        Ragged { role: Role, given: u64, each: u64 },
        Misaligned { role: Role, address: u64, dtype: DType },
        Overlap { output: Role, other: Role },
        NotInPlace { input: Role, output: Role },
        ReadOnly { role: Role },
        Scalar { name: &'static str, value: f32, allowed: &'static str },
        NotTaken { name: &'static str, reason: &'static str },
        Open { name: &'static str },
        OtherContext { what: &'static str, given: usize, expected: usize },
        NoDriver { reason: String },
        OldDriver { version: i32 },
        NoGpu { ordinal: usize, count: usize },
        NoTarget { sm: u32 },
        Jit { status: CUresult, log: String },
        Driver { 0: DriverError },
        Fault { 0: Box<Fault> },
    }
}

variants! {
    SpecError {
        UnknownName { what: &'static str, name: String, known: &'static [&'static str] },
        Rank { rank: usize },
        NoAxes {},
        AxisOutOfRange { axis: isize, rank: usize },
        AxisRepeated { axis: usize },
        ChannelAxisIsBatch {},
        Groups { groups: usize, channels: usize },
        DType { role: Role, dtype: DType, allowed: &'static str },
        Broadcast { role: Role, shape: Vec<usize>, x: Vec<usize>, fix: &'static str },
        StrideCount { role: Role, rank: usize, strides: usize },
        StridesNotTaken { role: Role },
        SelfOverlap { role: Role },
        OpenSize { shape: Vec<usize>, rule: &'static str },
        TooLarge { role: Role },
        Block { block: u32 },
        ScaleOffset { value: f32 },
        Needs { feature: &'static str, needs: &'static str },
        OldGpu { feature: &'static str, needs: u32, sm: u32 },
        TooManyBlocks { blocks: u64 },
    }
}

variants! {
    Step {
        Normalize {},
        Moments {},
        Merge { 0: usize },
        Apply {},
        ApplyStored {},
        Backward {},
    }
}

variants! {
    FaultKind {
        BadLaunch {},
        OutOfBounds {},
        Misaligned {},
        UnwrittenRegister {},
        UnwrittenMemory {},
        Race {},
        MissedBarrier {},
        MissedShuffle {},
        Deadlock {},
        Runaway {},
        EarlyAccess {},
        ClusterProtocol {},
    }
}

const _: (fn(SpecError) -> Error, fn(DriverError) -> Error, fn(Box<Fault>) -> Error, fn(usize) -> Step) =
    (Error::Spec, Error::Driver, Error::Fault, Step::Merge);

fields! { Gpu { sm: u32, multiprocessors: u32, shared_bytes: u32 } }
fields! { Fault { kind: FaultKind, kernel: String, detail: String, site: Option<Box<Site>>, other: Option<Box<Site>> } }
fields! { Site { position: usize, line: String, block: [u32; 2], thread: u32 } }
fields! { Traffic { loads: BTreeMap<u32, u64>, stores: BTreeMap<u32, u64> } }

/// `ALL` starts with these variants, whose numbers and names stay as they are.
macro_rules! assert_names {
    ($enum:ident: $($variant:ident $name:literal,)+) => {
        const _: (&[$enum], &str) = ($enum::ALL, $enum::ALL[0].name());
        for (position, (variant, name)) in [$(($enum::$variant, $name)),+].into_iter().enumerate() {
            assert_eq!(($enum::ALL[position], variant as usize), (variant, position));
            assert_eq!((variant.name(), variant.to_string(), name.parse()), (name, name.to_owned(), Ok::<_, SpecError>(variant)));
        }
    };
}

#[test]
fn names_and_their_order() {
    assert_names!(DType:
        F16 "f16", BF16 "bf16", F32 "f32", F64 "f64",
        F8E4M3 "f8e4m3", F8E5M2 "f8e5m2", I8 "i8", U8 "u8",
    );
    assert_names!(Activation:
        Relu "relu", LeakyRelu "leaky-relu", Elu "elu", Silu "silu",
        Gelu "gelu", GeluTanh "gelu-tanh", Sigmoid "sigmoid", Tanh "tanh",
    );
    assert_names!(Role:
        X "x", Residual "residual", Scale "scale", Bias "bias",
        OutScale "out_scale", GivenMoments "given_moments", GivenMean "given_mean", GivenVariance "given_variance",
        GivenRstd "given_rstd", Dy "dy", Dsum "dsum", Shards "shards",
        Y "y", Sum "sum", Mean "mean", Rstd "rstd",
        RowScale "row_scale", Moments "moments", Dx "dx", Dscale "dscale",
        Dbias "dbias", Workspace "workspace",
    );
}

#[test]
fn constants() {
    const GPUS: [Gpu; 2] = [Gpu::H100, Gpu::new(90, 132, 227 << 10)];
    const F16_AND_I8: (usize, Option<f32>) = (DType::F16.bytes(), DType::I8.saturation());
    assert_eq!((GPUS[0], F16_AND_I8, ANY, Step::default()), (GPUS[1], (2, Some(127.0)), usize::MAX, Step::Normalize));
    let floats = [half::f16::DTYPE, half::bf16::DTYPE, f32::DTYPE, f64::DTYPE];
    let bytes = [float8::F8E4M3::DTYPE, float8::F8E5M2::DTYPE, i8::DTYPE, u8::DTYPE];
    assert_eq!([floats, bytes].concat(), DType::ALL[..8]);
}
