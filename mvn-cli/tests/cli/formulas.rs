//! `--formula` and `--input`.

use mvn_runtime::{DType, Formula, Gpu, Layout, Norm};
use mvn_tests::Sets;
use mvn_tests::formula::FormulaCase;
use safetensors::Dtype::{BF16, BOOL, F16, F32, F64, U8};

use crate::features::{OUT, on_every_device, run};
use crate::folder::{Folder, npy};

fn tensors_go_by_their_names(device: &str) {
    let folder = Folder::new();
    let (h, gate) = (("h", F16, &[2, 2][..], &[0.0, 1.0, 5.0, 0.0][..]), ("gate", BF16, &[2, 1][..], &[1.0, 2.0][..]));
    folder.save("in.safetensors", &[h, gate, ("dy", F32, &[2], &[1.0, 2.0]), ("δ", F64, &[], &[0.5])]);
    let formula = "sum = h + gate * dy; out = (norm(sum) + δ) as f32; m = mean(sum)";
    run(&folder, device, &format!("--epsilon 0 --formula '{formula}'"));
    assert_eq!(folder.tensor_names(OUT), "m out sum");
    folder.tensor(OUT, "sum").assert("F16", &[2, 2], &[1.0, 3.0, 7.0, 4.0]);
    folder.tensor(OUT, "out").assert("F32", &[2, 2], &[-0.5, 1.5, 1.5, -0.5]);
    folder.tensor(OUT, "m").assert("F32", &[2, 1], &[2.0, 5.5]);
}

fn masks_read_as_numbers(device: &str) {
    let folder = Folder::new();
    let (keep, count) = (("keep", BOOL, &[4][..], &[1.0, 0.0, 7.0, 1.0][..]), ("count", U8, &[1][..], &[200.0][..]));
    folder.save("in.safetensors", &[keep, count, ("x", BF16, &[4], &[1.0, 9.0, 2.0, -4.0])]);
    let formula = "--formula 'y = keep * x / amax(keep * x) * count'";
    run(&folder, device, formula);
    folder.tensor(OUT, "y").assert("BF16", &[4], &[50.0, 0.0, 100.0, -200.0]);
    assert_eq!(folder.ok(&format!("run in.safetensors --check --device {device} {formula}")).stderr, "");
}

fn axes_and_groups_choose_the_sets(device: &str) {
    let folder = Folder::new();
    folder.save("in.safetensors", &[("x", F32, &[1, 2, 2], &[1.0, 3.0, 9.0, 1.0]), ("w", F32, &[2], &[1.0, 5.0])]);
    for (sets, y, shape, variance) in [
        ("--groups 2", [-1.0, 1.0, 5.0, -5.0], &[1, 2][..], [1.0, 16.0]),
        ("--groups 2 --channel-axis -1", [-1.0, 5.0, 1.0, -5.0], &[1, 2], [16.0, 1.0]),
        ("--axes 0,1", [-1.0, 5.0, 1.0, -5.0], &[1, 1, 2], [16.0, 1.0]),
    ] {
        run(&folder, device, &format!("{sets} --formula 'y = norm(x, 0) * w; v = var(x)'"));
        folder.tensor(OUT, "y").assert("F32", &[1, 2, 2], &y);
        folder.tensor(OUT, "v").assert("F32", shape, &variance);
    }
}

fn formulas_of_models_pass_the_check(device: &str) {
    let folder = Folder::new();
    for (options, formula) in [
        ("2,5,96 --input gate:2,1,96 --input s:f32:2,1,96", "sum = h + gate * x; y = norm(sum) * (1 + s)"),
        ("5,769 --input w:769", "y = rms(x) as bf16 * w * silu(gate)"),
        (
            "3,4,128 --input w:128 --input cos:f32:3,1,128 --input sin:f32:3,1,128",
            "let n = (rms(q) * w) as bf16; y = n * cos + rotate(n, 64) * sin",
        ),
        ("2,30,7,11 --groups 10 --input b:30 --input time:2,30,1,1", "y = silu(norm(x + b + time) * b)"),
        (
            "4,512 --input w:512",
            "let n = (rms(x) * w) as bf16; s = max(amax(n, 128), 1e-4) / 448; q = (n / s) as f8e4m3",
        ),
        ("4,256", "let n = rotate(rms(x), 64); s = ceil_pow2(amax(rotate(n, 1), 32) / 127); q = (n / s) as i8"),
        ("4,300 --input a:300 --input b:300", "sum = h + rms(x) * (1 + a); y = rms(sum) * (1 + b)"),
        ("4,300 --input keep:bool --input p:scalar", "y = norm(h + x * keep / p)"),
    ] {
        let printed =
            folder.ok(&format!("run --device {device} --dtype bf16 --formula '{formula}' --random {options}"));
        let outputs = formula.parse::<Formula>().unwrap().outputs().count();
        assert_eq!(printed.stdout.matches(" of the bound\n").count(), outputs, "{formula}: {}", printed.stdout);
        assert_eq!(printed.stdout.lines().count(), outputs, "{formula}: {}", printed.stdout);
    }
}

/// Those that give a random case its sets, its inputs and its formula.
pub fn options_of(case: &FormulaCase) -> String {
    let list = |numbers: String| numbers.replace(['[', ']', ' '], "");
    let mut line = match case.frame.sets {
        Sets::Axes(ref axes) => format!("--axes={}", list(format!("{axes:?}"))),
        Sets::Groups { count, channel_axis } => format!("--groups {count} --channel-axis {channel_axis}"),
    };
    for input in &case.inputs {
        let form = input.tensor.as_ref().filter(|tensor| !tensor.shape.is_empty());
        let form = form.map(|tensor| format!("{}:{}", tensor.dtype, list(format!("{:?}", tensor.shape))));
        line += &format!(" --input {}:{}", input.name, form.as_deref().unwrap_or("scalar"));
    }
    format!("{line} --formula '{}'", case.formula)
}

fn random_formulas_pass_the_check(device: &str) {
    let folder = Folder::new();
    for case in mvn_tests::formula::cases(0..60, 3000) {
        folder.ok(&format!("run --random 1 --device {device} {}", options_of(&case)));
    }
}

on_every_device!(
    tensors_go_by_their_names,
    masks_read_as_numbers,
    axes_and_groups_choose_the_sets,
    formulas_of_models_pass_the_check,
    random_formulas_pass_the_check,
);

#[test]
fn a_npy_file_is_the_only_input_or_output() {
    let folder = Folder::new();
    folder.write("in.npy", &npy("|u1", false, "(2, 2)", &[1, 3, 8, 4]));
    folder.ok("run in.npy -o out.npy --formula 'spread = var(pixels)'");
    folder.array("out.npy").assert("<f4", &[2, 1], &[1.0, 4.0]);
    folder.fails("run in.npy -o out.npy --formula 'y = rms(x) * w'", "one array, and the formula reads x, w");
    folder.fails("run in.npy -o out.npy --formula 'a = rms(x); b = var(x)'", "holds a alone; write a .safetensors");
    folder.fails("run in.npy -o out.npy --formula 'y = rms(x) as bf16'", "a .npy file cannot hold bf16");
}

#[test]
fn emit_prints_what_the_library_plans_however_the_text_is_typed() {
    let formula: Formula = "y = rms(x * keep) * w + b * a".parse().unwrap();
    let layout = Layout::default().input("x", DType::BF16, &[8, 4, 128]).input("keep", DType::U8, &[8, 4, 128]);
    let layout = layout.input("w", DType::F32, &[128]).input("b", DType::BF16, &[4, 128]).scalar("a");
    let ptx = Norm::layer().formula(&formula).ptx(&Gpu::typical(90).unwrap(), &layout).unwrap();
    for (text, inputs) in [
        ("y = rms(x * keep) * w + b * a", "--input w:f32:128 --input b:4,128 --input keep:bool --input a:scalar"),
        (
            "\u{feff}// gated\r\nlet n = rms(x * keep);\r\n\ty = n * w + b * a;\r\n",
            "--input 'w : f32 : 128' --input 'b: 4, 128' --input=keep:u8 --input a:f32:scalar --input x",
        ),
    ] {
        let line = format!("emit --shape 8,4,128 --dtype bf16 --formula '{text}' {inputs}");
        assert_eq!(Folder::new().ok(&line).stdout, ptx);
    }
}

#[test]
fn mistakes_on_the_command_line() {
    let folder = Folder::new();
    let replaced = "--no-mean,--no-variance,--epsilon-outside,--activation relu,--nan-to-zero,--scale-offset 0,\
        --out-dtype f16,--sum-dtype f32,--round-before-scale,--stats,--step moments,--scale,--bias,--residual,\
        --out-scale,--scale-dtype f32,--shards 2,--stored";
    let refusal = |option: &str| format!("{} cannot be used with --formula; ", option.split(' ').next().unwrap());
    let others = [
        ("--input y:f32", "--input y names no input of the formula; choose one of x, w"),
        ("--input w:f32 --input w:6", "--input w is given twice"),
        ("--input w:half", "the type is one of f16, bf16, f32, bool, u8"),
        ("--input w:6:f32", "give the name, then the type, then the shape"),
        ("--input w:f32:2x3", "give sizes with commas between them"),
        ("--input :6", "start with the input's name"),
        ("--input w:5", "w of shape [5] does not broadcast"),
        ("--input w:scalar --input x:scalar", "an input that is a tensor"),
        ("--axes 2", "axis 2 is out of range"),
    ];
    let refusals = replaced.split(',').map(|option| (option, refusal(option)));
    for (options, message) in refusals.chain(others.map(|(options, message)| (options, message.to_owned()))) {
        for command in ["run -o y.safetensors --random", "emit --shape", "bench --shape"] {
            folder.fails(&format!("{command} 4,6 --formula 'y = rms(x) * w' {options}"), &message);
        }
    }
    folder.fails("emit --shape 4,6 --input w:6", "--input needs --formula");
    folder.fails("emit --shape 4,6 --formula 'y = x\r\n + nrm(x)'", "line 2, column 4 of the formula, at `nrm`");
    folder.fails("emit --shape 4,6 --formula 'y = rotate(rms(x), 2)'", "runs of 4 do not divide the last axis");
    let long = folder.command(&format!("emit --shape 4 --formula '{}'", "(".repeat(99_000))).output().unwrap();
    assert!(long.status.code() == Some(2) && long.stderr.len() < 200, "{}", long.stderr.len());
    assert!(folder.names().is_empty());
}

#[test]
fn mistakes_in_the_file() {
    let folder = Folder::new();
    for (names, options, message) in [
        (&["x"][..], "", "it has no tensor named `w`, which the formula reads; add one\n"),
        (&["x", "weight"], "", "add one, or rename `weight`"),
        (&["x", "w", "bias"], "", "the formula reads x, w, and not the tensor `bias`"),
        (&["x", "w", "y"], "", "and not the tensor `y`"),
        (&["x", "w"], "--stats", "--stats cannot be used with --formula"),
        (&["x", "w"], "--input w:f32", "cannot be used with"),
    ] {
        folder.save("in", &names.iter().map(|&name| (name, F32, &[2][..], &[1.0; 2][..])).collect::<Vec<_>>());
        folder.fails(&format!("run in -o y.safetensors --formula 'y = rms(x) * w' {options}"), message);
    }
    assert_eq!(folder.names(), ["in"]);
}
