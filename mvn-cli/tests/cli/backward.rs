//! dy in the input gives gradients in the output, on any device.

use mvn_runtime::Activation;
use safetensors::Dtype::{BF16, F16, F32};

use crate::features::{OUT, on_every_device, run};
use crate::folder::Folder;

fn layer_norm_has_three_gradients(device: &str) {
    let folder = Folder::new();
    // z is ∓1 and rstd is 1/2; g is (4, 0, 0, 0) and (0, 2, 0, 0).
    let x = ("x", F32, &[2, 4][..], &[1.0, 5.0, 1.0, 5.0, 0.0, 4.0, 4.0, 0.0][..]);
    let dy = ("dy", F32, &[2, 4][..], &[2.0, 0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0][..]);
    folder.save("in.safetensors", &[x, dy, ("scale", F16, &[4], &[2.0, 1.0, 1.0, 1.0]), ("bias", BF16, &[], &[1.0])]);
    run(&folder, device, "--epsilon 0");
    assert_eq!(folder.tensor_names(OUT), "dbias dscale dx y");
    folder.tensor(OUT, "y").assert("F32", &[2, 4], &[-1.0, 2.0, 0.0, 2.0, -1.0, 2.0, 2.0, 0.0]);
    folder.tensor(OUT, "dx").assert("F32", &[2, 4], &[1.0, 0.0, -1.0, 0.0, 0.0, 0.5, -0.5, 0.0]);
    folder.tensor(OUT, "dscale").assert("F16", &[4], &[-2.0, 2.0, 0.0, 0.0]);
    folder.tensor(OUT, "dbias").assert("BF16", &[], &[4.0]);

    run(&folder, device, "--epsilon 0 --stats");
    assert_eq!(folder.tensor_names(OUT), "dbias dscale dx mean rstd y");
    folder.tensor(OUT, "mean").assert("F32", &[2, 1], &[3.0, 2.0]);
    folder.tensor(OUT, "rstd").assert("F32", &[2, 1], &[0.5, 0.5]);
}

fn each_option_reaches_the_gradient(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[1, 2][..], &[1.0, 7.0][..]);
    folder.save("in.safetensors", &[x, ("scale", F32, &[], &[1.0]), ("dy", F32, &[2], &[10.0, 0.0])]);
    for (options, dx, dscale) in [
        ("--epsilon 0 --no-mean", [1.96, -0.28], 2.0),
        ("--no-variance", [5.0, -5.0], -30.0),
        ("--epsilon 16", [0.64, -0.64], -6.0),
        ("--epsilon 1 --epsilon-outside", [0.3125, -0.3125], -7.5),
        ("--epsilon 16 --scale-offset 1", [1.28, -1.28], -6.0),
        ("--epsilon 16 --activation leaky-relu:0.5", [0.32, -0.32], -3.0),
    ] {
        run(&folder, device, options);
        folder.tensor(OUT, "dx").assert("F32", &[1, 2], &dx);
        folder.tensor(OUT, "dscale").assert("F32", &[], &[dscale]);
    }
}

fn dsum_is_added_and_both_broadcast(device: &str) {
    let folder = Folder::new();
    let (x, residual) = (("x", F16, &[2, 2][..], &[1.0, 0.0, 3.0, -6.0][..]), ("residual", F16, &[][..], &[1.0][..]));
    folder
        .save("in.safetensors", &[x, residual, ("dy", F32, &[2], &[6.0, 2.0]), ("dsum", BF16, &[2, 1], &[10.0, 20.0])]);
    run(&folder, device, "--no-variance --activation relu");
    assert_eq!(folder.tensor_names(OUT), "dx sum y");
    folder.tensor(OUT, "dx").assert("F16", &[2, 2], &[13.0, 7.0, 23.0, 17.0]);
}

fn an_empty_x_has_zero_sums(device: &str) {
    let folder = Folder::new();
    folder
        .save("in.safetensors", &[("x", F32, &[0, 2], &[]), ("dy", F32, &[0, 2], &[]), ("bias", F32, &[2], &[1.0; 2])]);
    run(&folder, device, "");
    folder.tensor(OUT, "dx").assert("F32", &[0, 2], &[]);
    folder.tensor(OUT, "dbias").assert("F32", &[2], &[0.0; 2]);
}

fn the_check_counts_the_sets_that_it_lets_off(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[3, 2][..], &[1.0, 3.0, 30000.0, 30001.0, f64::NAN, 1.0][..]);
    folder
        .save("in", &[x, ("dy", F32, &[2], &[1.0, 2.0]), ("scale", F32, &[2], &[1.0; 2]), ("bias", F32, &[], &[0.0])]);
    let stdout = folder.ok(&format!("run in --check --device {device}")).stdout;
    assert!(stdout.contains("dx: ") && stdout.contains("dbias: ") && !stdout.contains("dscale: "), "{stdout}");
    assert!(stdout.ends_with("sets whose gradients the bound does not cover: 2\n"), "{stdout}");
}

fn random_gradients_pass_the_check(device: &str) {
    let folder = Folder::new();
    let activations: Vec<_> =
        Activation::ALL.iter().map(|name| format!("9,200 --backward --activation {name}")).collect();
    for options in activations.iter().map(String::as_str).chain([
        "9,200 --backward --activation elu:0.5",
        "70,769 --backward --dtype f16",
        "70,256 --backward --dtype bf16 --no-mean --scale-dtype f32 --residual --sum-dtype f32",
        "40,256 --backward --dtype bf16 --scale-dtype f32 --round-before-scale --activation relu",
        "40,256 --backward --out-dtype bf16 --no-variance --activation relu",
        "2,30,7,11 --backward --groups 10 --residual=2,30,1,1 --activation silu",
        "2,7,11,30 --backward=30 --dtype f16 --groups 10 --channel-axis -1",
        "2,3,9000 --backward=1 --groups 3",
        "3,4,5,6 --backward --axes 0,2,3 --epsilon 0.5 --epsilon-outside",
    ]) {
        let stdout = folder.ok(&format!("run --device {device} --scale --bias --random {options}")).stdout;
        assert!(["dx: ", "dscale: ", "dbias: "].iter().all(|line| stdout.contains(line)), "{options}: {stdout}");
        assert!(!stdout.contains("sets "), "{options}: {stdout}");
    }
    let modulated = "2,9,64 --backward --scale=2,1,64 --bias=2,9,64 --scale-offset 1";
    assert!(folder.ok(&format!("run --device {device} --random {modulated}")).stdout.contains("dbias: "));
}

on_every_device!(
    layer_norm_has_three_gradients,
    each_option_reaches_the_gradient,
    dsum_is_added_and_both_broadcast,
    an_empty_x_has_zero_sums,
    the_check_counts_the_sets_that_it_lets_off,
    random_gradients_pass_the_check,
);
