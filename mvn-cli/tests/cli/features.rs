//! Each feature gives the right values, on any device.

use safetensors::Dtype::{BF16, F16, F32, F64};

use crate::folder::Folder;

pub const OUT: &str = "out.safetensors";

/// Runs on `in.safetensors`, with the check and without it, when y replaces x.
#[track_caller]
pub fn run(folder: &Folder, device: &str, options: &str) {
    let line = format!("run in.safetensors -o {OUT} --device {device} {options}");
    assert!(folder.ok(&format!("{line} --check")).stdout.contains("of the bound"));
    // In print, each value has all its bits but a NaN's, whose sign is up to the compiler.
    let results = || {
        let names = folder.tensor_names(OUT);
        names.split(' ').map(|name| format!("{name} {:?}", folder.tensor(OUT, name))).collect::<Vec<_>>()
    };
    let checked = results();
    folder.ok(&line);
    assert_eq!(results(), checked);
}

fn layer_norm_with_statistics(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[2, 2][..], &[1.0, 3.0, 8.0, 4.0][..]);
    folder.save("in.safetensors", &[x, ("scale", F16, &[2], &[1.0, 10.0]), ("bias", BF16, &[2, 1], &[0.5, 2.0])]);
    run(&folder, device, "--epsilon 0 --stats");
    assert_eq!(folder.tensor_names(OUT), "mean rstd y");
    folder.tensor(OUT, "y").assert("F32", &[2, 2], &[-0.5, 10.5, 3.0, -8.0]);
    folder.tensor(OUT, "mean").assert("F32", &[2, 1], &[2.0, 6.0]);
    folder.tensor(OUT, "rstd").assert("F32", &[2, 1], &[1.0, 0.5]);
}

fn each_option_reaches_the_kernel(device: &str) {
    let folder = Folder::new();
    folder.save("in.safetensors", &[("x", F32, &[2, 2], &[1.0, 7.0, 7.0, 1.0]), ("scale", F32, &[], &[1.0])]);
    for (options, [low, high]) in [
        ("--epsilon 0 --no-mean", [0.2, 1.4]),
        ("--no-variance", [-3.0, 3.0]),
        ("--epsilon 16", [-0.6, 0.6]),
        ("--epsilon 1 --epsilon-outside", [-0.75, 0.75]),
        ("--epsilon 0 --scale-offset -3", [2.0, -2.0]),
        ("--epsilon 0 --axes -1,0 --activation relu", [0.0, 1.0]),
        ("--epsilon 0 --activation leaky-relu", [-0.01, 1.0]),
        ("--epsilon 0 --activation leaky-relu:0.25", [-0.25, 1.0]),
        ("--epsilon 0 --activation elu:2", [-1.264241, 1.0]),
        ("--epsilon 0 --activation silu", [-0.268941, 0.731059]),
        ("--epsilon 0 --activation gelu", [-0.158655, 0.841345]),
        ("--epsilon 0 --activation gelu-tanh", [-0.158808, 0.841192]),
        ("--epsilon 0 --activation sigmoid", [0.268941, 0.731059]),
        ("--epsilon 0 --activation tanh", [-0.761594, 0.761594]),
    ] {
        run(&folder, device, options);
        folder.tensor(OUT, "y").assert("F32", &[2, 2], &[low, high, high, low]);
    }

    folder.save("in.safetensors", &[("x", BF16, &[2], &[1.0, 7.0])]);
    run(&folder, device, "--epsilon 0 --no-mean --round-before-scale --out-dtype f32");
    folder.tensor(OUT, "y").assert("F32", &[2], &[205.0 / 1024.0, 179.0 / 128.0]);
}

fn groups_in_both_layouts(device: &str) {
    let folder = Folder::new();
    let scale = ("scale", F32, &[2][..], &[1.0, 5.0][..]);
    folder.save("in.safetensors", &[("x", F16, &[1, 2, 2], &[1.0, 3.0, 9.0, 1.0]), scale]);
    run(&folder, device, "--groups 2 --epsilon 0 --stats");
    folder.tensor(OUT, "y").assert("F16", &[1, 2, 2], &[-1.0, 1.0, 5.0, -5.0]);
    folder.tensor(OUT, "mean").assert("F32", &[1, 2], &[2.0, 5.0]);
    run(&folder, device, "--groups 2 --channel-axis -1 --epsilon 0 --stats");
    folder.tensor(OUT, "y").assert("F16", &[1, 2, 2], &[-1.0, 5.0, 1.0, -5.0]);
    folder.tensor(OUT, "rstd").assert("F32", &[1, 2], &[0.25, 1.0]);
}

fn residual_and_sum(device: &str) {
    let folder = Folder::new();
    folder.save("in.safetensors", &[("x", BF16, &[2], &[256.0, 256.0]), ("residual", F32, &[2], &[0.25, 0.5])]);
    for (option, dtype, sum, y) in [("", "BF16", [256.0; 2], 0.0), ("--sum-dtype f32", "F32", [256.25, 256.5], 0.125)] {
        run(&folder, device, &format!("--no-variance {option}"));
        folder.tensor(OUT, "sum").assert(dtype, &[2], &sum);
        folder.tensor(OUT, "y").assert("BF16", &[2], &[-y, y]);
        folder.ok(&format!("run in.safetensors -o y.npy --device {device} --no-variance --out-dtype f32 {option}"));
        folder.array("y.npy").assert("<f4", &[2], &[-y, y]);
    }
}

fn quantized_outputs(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[2, 2][..], &[-254.0, 100.0, 0.0, 0.0][..]);
    folder.save("in.safetensors", &[x]);
    run(&folder, device, "--no-mean --no-variance --out-dtype i8");
    folder.tensor(OUT, "y").assert("I8", &[2, 2], &[-127.0, 50.0, 0.0, 0.0]);
    folder.tensor(OUT, "out_scale").assert("F32", &[2, 1], &[2.0, 1.0]);

    folder.save("in.safetensors", &[x, ("out_scale", F32, &[], &[0.5])]);
    run(&folder, device, "--no-mean --no-variance --out-dtype f8e4m3");
    assert_eq!(folder.tensor_names(OUT), "y");
    folder.tensor(OUT, "y").assert("F8_E4M3", &[2, 2], &[-448.0, 192.0, 0.0, 0.0]);
}

fn nan_and_overflow_spoil_one_set(device: &str) {
    let folder = Folder::new();
    let x = [f64::NAN, 1.0, f64::INFINITY, 1.0, 1.0, 3.0, 3e38, -3e38];
    folder.save("in.safetensors", &[("x", F32, &[4, 2], &x)]);
    for options in ["--stats", "--no-mean", "--no-variance", "--out-dtype i8", "--out-dtype f8e5m2", "--step moments"] {
        run(&folder, device, options);
    }
    run(&folder, device, "--epsilon 0");
    let y = folder.tensor(OUT, "y").values;
    assert!(y[..4].iter().all(|y| y.is_nan()) && y[4..6] == [-1.0, 1.0], "{y:?}");
    run(&folder, device, "--epsilon 0 --nan-to-zero");
    assert_eq!(folder.tensor(OUT, "y").values[..6], [0.0, 0.0, 0.0, 0.0, -1.0, 1.0]);
}

fn large_offsets_pass_the_check(device: &str) {
    let folder = Folder::new();
    let mut x = vec![3000.0; 5000];
    x[0] = 2999.0;
    folder.save("in.safetensors", &[("x", F32, &[1, 5000], &x)]);
    run(&folder, device, "--step moments");
    run(&folder, device, "--stats");
    let mut y = vec![0.013803; 5000];
    y[0] = -68.99933;
    folder.tensor(OUT, "y").assert("F32", &[1, 5000], &y);
}

fn an_empty_tensor_succeeds(device: &str) {
    let folder = Folder::new();
    folder.save("in.safetensors", &[("x", F16, &[2, 0, 512], &[])]);
    folder.ok(&format!("run in.safetensors -o {OUT} --device {device} --check --stats"));
    folder.tensor(OUT, "y").assert("F16", &[2, 0, 512], &[]);
    folder.ok(&format!("run in.safetensors -o {OUT} --device {device} --check --axes 1,2 --step moments"));
    folder.tensor(OUT, "moments").assert("F64", &[2, 1, 1, 3], &[0.0; 6]);
}

fn moments_merge_and_apply(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[1, 2][..], &[1.0, 3.0][..]);
    folder.save("in.safetensors", &[x, ("scale", F32, &[2], &[1.0, 1.0])]);
    run(&folder, device, "--step moments --activation elu");
    assert_eq!(folder.tensor_names(OUT), "moments");
    folder.tensor(OUT, "moments").assert("F64", &[1, 1, 3], &[2.0, 2.0, 2.0]);

    folder.save("in.safetensors", &[("moments", F64, &[3, 1, 1, 3], &[2.0, 2.0, 2.0, 0.0, 0.0, 0.0, 2.0, 6.0, 18.0])]);
    run(&folder, device, "--step merge");
    folder.tensor(OUT, "moments").assert("F64", &[1, 1, 3], &[4.0, 4.0, 36.0]);

    folder.save("in.safetensors", &[x, ("moments", F64, &[1, 1, 3], &[4.0, 4.0, 36.0])]);
    run(&folder, device, "--step apply --epsilon 0");
    folder.tensor(OUT, "y").assert("F32", &[1, 2], &[-1.0, -1.0 / 3.0]);

    folder.save("in.safetensors", &[x, ("mean", F32, &[1], &[5.0]), ("variance", F32, &[1], &[4.0])]);
    run(&folder, device, "--step apply --epsilon 0");
    folder.tensor(OUT, "y").assert("F32", &[1, 2], &[-2.0, -1.0]);
    run(&folder, device, "--step apply --epsilon 0 --no-mean");
    folder.tensor(OUT, "y").assert("F32", &[1, 2], &[0.5, 1.5]);
}

fn random_inputs_pass_the_check(device: &str) {
    let folder = Folder::new();
    for options in [
        "5,769 --dtype f16 --scale --bias --stats --block 64",
        "3,4096 --dtype bf16 --no-mean --scale --scale-dtype f32 --round-before-scale --batch-invariant",
        "2,5,96 --dtype bf16 --scale=2,1,96 --bias=2,1,96 --scale-offset 1 --activation gelu-tanh",
        "2,30,7,11 --groups 10 --scale --bias --residual=2,30,1,1 --activation silu --stats",
        "2,7,11,30 --dtype f16 --groups 10 --channel-axis -1 --scale --bias --out-dtype f8e4m3 --out-scale",
        "3,4,5,6 --axes 0,2,3 --scale --epsilon 1e-9 --epsilon-outside --stats",
        "4,300 --dtype f16 --residual --sum-dtype f32 --out-dtype f8e5m2",
        "1,70000 --no-variance --stats",
        "2,6,50 --groups 3 --step moments --residual",
        "2,6,50 --step moments --no-mean",
        "2,6,50 --groups 3 --step merge --shards 5",
        "2,6,50 --axes 1 --step apply --no-mean --stats",
        "2,6,50 --axes 0,2 --step apply --stored --bias",
    ] {
        let printed = folder.ok(&format!("run --device {device} --random {options}"));
        assert!(printed.stdout.contains(": largest error "), "{options}: {}", printed.stdout);
    }
}

macro_rules! on_every_device {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test("cpu");
            }

            #[test]
            fn sim() {
                super::$test("sim");
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test("cuda");
            }
        }
    )+};
}
pub(crate) use on_every_device;

on_every_device!(
    layer_norm_with_statistics,
    each_option_reaches_the_kernel,
    groups_in_both_layouts,
    residual_and_sum,
    quantized_outputs,
    nan_and_overflow_spoil_one_set,
    large_offsets_pass_the_check,
    an_empty_tensor_succeeds,
    moments_merge_and_apply,
    random_inputs_pass_the_check,
);
