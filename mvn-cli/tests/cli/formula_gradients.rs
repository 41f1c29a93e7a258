//! The gradient of a formula's output in the input gives those of its inputs in the output.

use mvn_runtime::{DType, Formula, Gpu, Layout, Norm, Step};
use safetensors::Dtype::{BF16, BOOL, F16, F32};

use crate::features::{OUT, on_every_device, run};
use crate::folder::Folder;
use crate::formulas::options_of;

fn every_float_input_has_a_gradient(device: &str) {
    let folder = Folder::new();
    // sum is (1, 5, 1, 5) and (0, 4, 4, 0), so z is ∓1 and rstd is 1/2.
    let h = ("h", F32, &[2, 4][..], &[0.0, 5.0, 0.0, 4.0, -1.0, 4.0, 3.0, -1.0][..]);
    let (x, keep) = (("x", F16, &[2, 4][..], &[0.5; 8][..]), ("keep", BOOL, &[4][..], &[1.0, 0.0, 1.0, 1.0][..]));
    let (gate, w) = (("gate", F32, &[][..], &[2.0][..]), ("w", BF16, &[4][..], &[2.0, 1.0, 1.0, 1.0][..]));
    let dy = ("dy", F32, &[2, 4][..], &[2.0, 0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0][..]);
    let formula = "--epsilon 0 --formula 'sum = h + gate * x * keep; y = norm(sum) * w'";

    folder.save("in.safetensors", &[h, x, keep, gate, w, dy]);
    run(&folder, device, formula);
    assert_eq!(folder.tensor_names(OUT), "dgate dh dw dx sum y");
    folder.tensor(OUT, "y").assert("F32", &[2, 4], &[-2.0, 1.0, -1.0, 1.0, -2.0, 1.0, 1.0, -1.0]);
    folder.tensor(OUT, "dh").assert("F32", &[2, 4], &[1.0, 0.0, -1.0, 0.0, 0.0, 0.5, -0.5, 0.0]);
    folder.tensor(OUT, "dx").assert("F16", &[2, 4], &[2.0, 0.0, -2.0, 0.0, 0.0, 0.0, -1.0, 0.0]);
    folder.tensor(OUT, "dgate").assert("F32", &[], &[-0.25]);
    folder.tensor(OUT, "dw").assert("BF16", &[4], &[-2.0, 2.0, 0.0, 0.0]);

    folder.save("in.safetensors", &[h, x, keep, gate, w, ("dsum", F16, &[2, 4], &[3.0; 8])]);
    run(&folder, device, formula);
    folder.tensor(OUT, "dh").assert("F32", &[2, 4], &[3.0; 8]);
    folder.tensor(OUT, "dgate").assert("F32", &[], &[9.0]);
    folder.tensor(OUT, "dw").assert("BF16", &[4], &[0.0; 4]);
}

fn statistics_have_gradients_too(device: &str) {
    let folder = Folder::new();
    let x = ("x", F32, &[1, 2, 2][..], &[1.0, 3.0, 9.0, 1.0][..]);
    for (sets, shape, dx) in [
        ("--groups 2", &[1, 2][..], [0.0, 2.0, 42.0, -38.0]),
        ("--groups 2 --channel-axis -1", &[1, 2], [-3.0, 12.0, 5.0, -8.0]),
        ("--axes 0,1", &[2], [-3.0, 12.0, 5.0, -8.0]),
    ] {
        folder.save("in.safetensors", &[x, ("dm", F32, shape, &[2.0, 4.0]), ("dv", F32, shape, &[1.0, 10.0])]);
        run(&folder, device, &format!("{sets} --formula 'm = mean(x); v = var(x)'"));
        folder.tensor(OUT, "dx").assert("F32", &[1, 2, 2], &dx);
    }
}

fn sums_of_no_elements_are_zeros(device: &str) {
    let folder = Folder::new();
    for (shape, w) in [([0, 2], &[2][..]), ([2, 0], &[2, 1])] {
        folder.save("in.safetensors", &[("x", F32, &shape, &[]), ("dy", F32, &shape, &[]), ("w", F32, w, &[1.0; 2])]);
        run(&folder, device, "--formula 'y = norm(x) * w'");
        folder.tensor(OUT, "dw").assert("F32", w, &[0.0; 2]);
    }
}

fn gradients_of_models_pass_the_check(device: &str) {
    let folder = Folder::new();
    for (options, formula, gradients) in [
        ("2,5,96 --backward --input g:2,1,96 --input s:f32:2,1,96", "sum = h + g * x; y = norm(sum) * (1 + s)", 4),
        ("5,769 --backward --input w:f32:769", "y = rms(x) as bf16 * w * silu(gate)", 3),
        (
            "3,4,128 --backward --input w:128 --input cos:f32:3,1,128 --input sin:f32:3,1,128",
            "let n = (rms(q) * w) as bf16; y = n * cos + rotate(n, 64) * sin",
            4,
        ),
        ("2,30,7,11 --groups 10 --backward --input b:f32:30 --input t:2,30,1,1", "y = silu(norm(x + b + t) * b)", 3),
        ("4,300 --input dy:f32 --input a:f32:300 --input b:300", "sum = h + rms(x) * (1 + a); y = rms(sum) * b", 4),
        ("4,300 --backward --input keep:bool --input p:scalar --input r:f32:4,1", "y = norm(h + x * keep / p) * r", 3),
        ("6,5,9 --axes 0,2 --input dy --input w:f32:5,1", "y = norm(x) * w; m = mean(x); v = var(x)", 2),
        ("4,64 --input dn", "n = rms(x); s = amax(n, 32) / 448; q = (n / s) as f8e4m3", 1),
        ("300,2 --backward --input w:f32:2", "sum = h + x; y = rms(sum) * w", 3),
    ] {
        let line = format!("run --device {device} --dtype bf16 --formula '{formula}' --random {options}");
        let stdout = folder.ok(&line).stdout;
        assert_eq!(stdout.matches("L2 error").count(), gradients, "{formula}: {stdout}");
        assert!(stdout.ends_with(" of the bound\n"), "{formula}: {stdout}");
    }
}

fn gradients_of_random_formulas_pass_the_check(device: &str) {
    let (folder, mut checked) = (Folder::new(), 0);
    for case in mvn_tests::formula::cases(0..60, 1000) {
        let line = format!("run --random 1 --backward --device {device} {}", options_of(&case));
        let output = folder.command(&line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success() || stderr.contains("gradient"), "{line}\n{stdout}{stderr}");
        checked += stdout.matches("L2 error").count();
    }
    assert!(checked >= 60, "{checked}");
}

on_every_device!(
    every_float_input_has_a_gradient,
    statistics_have_gradients_too,
    sums_of_no_elements_are_zeros,
    gradients_of_models_pass_the_check,
    gradients_of_random_formulas_pass_the_check,
);

#[test]
fn emit_prints_the_backward_plan_alone() {
    let text = "sum = h + x; y = rms(sum) * w * a";
    let (norm, x) = (Norm::layer().formula(&text.parse::<Formula>().unwrap()).step(Step::Backward), [64, 512]);
    let inputs = [("h", DType::BF16, &x[..]), ("x", DType::BF16, &x), ("w", DType::F32, &[512])].into_iter();
    let layout = inputs.fold(Layout::default().scalar("a").saved(), |layout, (name, dtype, shape)| {
        layout.input(name, dtype, shape).gradient(name, dtype)
    });
    for (options, layout) in [
        ("--backward", layout.clone().gradient("sum", DType::BF16).gradient("y", DType::BF16)),
        ("--input dy:f32", layout.gradient("y", DType::F32)),
    ] {
        let line = format!("emit --shape 64,512 --dtype bf16 --formula '{text}' --input w:f32:512 --input a:scalar");
        let ptx = Folder::new().ok(&format!("{line} {options}")).stdout;
        assert_eq!(ptx, norm.ptx(&Gpu::typical(90).unwrap(), &layout).unwrap());
    }
}

#[test]
fn mistakes() {
    let folder = Folder::new();
    let many = format!("y = rms(x){}", ('a'..='w').take(22).map(|name| format!(" + _{name}")).collect::<String>());
    for (formula, options, message) in [
        ("y = x / amax(x)", "--backward", "column 9 of the formula, at `amax(x)`: `amax` has no gradient"),
        ("y = ceil_pow2(var(x))", "--backward", "`ceil_pow2` has no gradient"),
        ("y = rms(x) as f8e4m3", "--backward", "a quantized output has no gradient"),
        ("y = rms(x)", "--backward=6", "a gradient has the shape of its output"),
        ("y = rms(x)", "--input dy:6", "dy has shape [6]; the operation needs [4, 6]"),
        ("y = rms(x)", "--input dy:bool", "dy cannot be u8"),
        ("y = rms(x)", "--input dx", "--input dx names no input of the formula; choose one of x, or dNAME"),
        ("y = rms(x) * dy", "--backward", "dy is a name in the text, and also one that the gradient needs"),
        ("y = rms(x) * dx", "--backward", "dx is a name in the text"),
        ("y = rms(x)", "--backward --input x:u8", "the gradient of an output and that of an input"),
        (&many, "--backward", "at most 19 inputs and outputs"),
    ] {
        for command in ["run -o y.safetensors --random", "emit --shape", "bench --shape"] {
            folder.fails(&format!("{command} 4,6 --formula '{formula}' {options}"), message);
        }
    }
    for (name, options, message) in [
        ("dy", "-o y.safetensors --formula 'y = x / amax(x)'", "`amax` has no gradient"),
        ("dy", "-o y.npy --formula 'y = rms(x)'", "write a .safetensors file to keep dx"),
        ("dy", "-o y.safetensors --formula 'y = var(x)'", "dy has shape [2]; the operation needs [1]"),
        ("dx", "-o y.safetensors --formula 'y = rms(x)'", "`dx` is the gradient of an input"),
    ] {
        folder.save("in", &["x", name].map(|name| (name, F32, &[2][..], &[1.0, 2.0][..])));
        folder.fails(&format!("run in {options}"), message);
    }
    assert_eq!(folder.names(), ["in"]);
}
