//! A mistake gives one clear message, and writes nothing.

use safetensors::Dtype::{BF16, F32, F64};

use crate::folder::Folder;

#[test]
fn in_the_options() {
    let folder = Folder::new();
    for (options, message) in [
        ("--axes 2", "axis 2 is out of range"),
        ("--axes 1,-1", "axis 1 is named twice"),
        ("--axes 1 --groups 2", "cannot be used with"),
        ("--groups 4", "4 groups do not divide 6 channels"),
        ("--groups 0", "0 groups do not divide"),
        ("--channel-axis -1", "a channel axis needs groups"),
        ("--epsilon -1e-5", "finite and not negative"),
        ("--epsilon nan", "finite and not negative"),
        ("--activation swish", "there is no activation `swish`; choose one of relu"),
        ("--activation relu:0.1", "relu takes no alpha"),
        ("--activation elu:x", "alpha must be a finite number"),
        ("--axes 0,x", "give axes with commas between them"),
        ("--dtype f64", "'f64' for '--dtype <TYPE>': choose one of f16, bf16, f32\n"),
        ("--dtype half", "'half' for '--dtype <TYPE>': choose one of f16, bf16, f32\n"),
        ("--scale --scale-dtype i8", "choose one of f16, bf16, f32\n"),
        ("--residual --sum-dtype half", "choose one of f16, bf16, f32\n"),
        ("--out-dtype u8", "choose one of f16, bf16, f32, f8e4m3, f8e5m2, i8\n"),
        ("--scale=5", "scale of shape [5] does not broadcast"),
        ("--scale 5", "scale of shape [5] does not broadcast"),
        ("--scale-offset 1", "scale_offset needs a scale"),
        ("--scale-dtype f32", "--scale-dtype needs --scale or --bias"),
        ("--sum-dtype f32", "--sum-dtype needs a residual"),
        ("--out-scale", "out_scale needs a y of type"),
        ("--block 100", "a multiple of 32 up to 1024"),
        ("--shards 2", "--shards needs --step merge"),
        ("--step merge --shards 0", "at least one shard"),
        ("--backward --out-dtype i8", "a quantized y has no gradients; leave out --out-dtype i8"),
        ("--backward --step merge", "there are no gradients in steps"),
        ("--backward=5", "dy of shape [5] does not broadcast"),
        ("--backward 5", "dy of shape [5] does not broadcast"),
        ("--step moments --stats", "--stats needs a step that normalizes"),
    ] {
        for command in ["run -o y.safetensors --random", "emit --shape", "bench --shape"] {
            folder.fails(&format!("{command} 4,6 {options}"), message);
        }
    }
    assert!(folder.names().is_empty());
}

#[test]
fn in_the_command() {
    let folder = Folder::new();
    folder.save("x", &[("x", BF16, &[2], &[1.0, 2.0])]);
    std::fs::create_dir(folder.path("folder.npy")).unwrap();
    for (line, message) in [
        ("run", "<INPUT|--random <SHAPE>>"),
        ("run x", "add -o OUTPUT"),
        ("run x --random 4", "cannot be used with"),
        ("run x --check --scale", "cannot be used with"),
        ("run x --check --dtype f16", "cannot be used with"),
        ("run x --check --device tpu", "choose auto, cuda, cuda:N, cpu or sim"),
        ("run absent.npy -o y.npy", "cannot read absent.npy"),
        ("run folder.npy -o y.npy", "cannot read folder.npy: it is not a regular file"),
        ("run x -o folder.npy", "cannot write folder.npy: it is not a regular file"),
        ("run x -o absent/y.safetensors", "cannot write absent/y.safetensors"),
        ("run x -o y.txt", "end its name with .npy or .safetensors"),
        ("run x -o y.npy", "a .npy file cannot hold bf16"),
        ("run x -o y.npy --out-dtype f8e4m3", "a .npy file cannot hold f8e4m3"),
        ("run x -o y.npy --out-dtype f32 --stats", "write a .safetensors file to keep mean, rstd"),
        ("run x -o y.npy --out-dtype i8", "write a .safetensors file to keep out_scale"),
        ("run --random 4 --backward --bias -o y.npy", "write a .safetensors file to keep dx, dbias"),
        ("run x --check --backward", "cannot be used with"),
        ("run --random 4x6", "such as 64,4096"),
        ("run --random 1,1,1,1,1,1,1,1,1", "the tensor has 9 axes"),
        ("run --random 4000000,4000000", "spans more than 2^40 elements"),
        ("emit --shape 18446744073709551615,8", "too large to address"),
        ("emit --shape 8 --arch sm_70", "needs sm_75 or later"),
        ("emit --shape 8 --arch hopper", "such as sm_90"),
        ("emit --shape 8 --arch sm_80 --out-dtype f8e4m3", "needs sm_89"),
        ("bench --shape 8 --device cpu", "bench times only GPUs"),
        ("bench --shape 0,8", "an empty tensor launches nothing"),
    ] {
        folder.fails(line, message);
    }
    assert_eq!(folder.names(), ["folder.npy", "x"]);
}

#[test]
fn in_the_tensors() {
    let folder = Folder::new();
    folder.write("y.safetensors", b"earlier");
    for (name, shape, options, message) in [
        (
            "weight",
            &[3][..],
            "",
            "`weight` is none of x, scale, bias, residual, out_scale, dy, dsum; rename it to `scale`",
        ),
        ("scale", &[2], "", "scale of shape [2] does not broadcast against x of shape [2, 3]"),
        ("out_scale", &[2], "--out-dtype i8", "out_scale has shape [2]; the operation needs [1]"),
        ("moments", &[2, 3], "", "add --step apply"),
        ("moments", &[3, 2], "--step apply", "moments has shape [3, 2]; the operation needs [2, 1, 3]"),
        ("dy", &[2], "", "dy of shape [2] does not broadcast against x of shape [2, 3]"),
        ("dy", &[2, 3], "--out-dtype f8e4m3", "a quantized y has no gradients"),
        ("dy", &[2, 3], "--step moments", "there are no gradients in steps"),
        ("dsum", &[2, 3], "", "the input has `dsum` but no `dy`"),
        ("mean", &[2], "--step apply", "the input has no `variance`"),
        ("bias", &[3], "--step apply", "either `moments` or `mean` and `variance`"),
    ] {
        let values = vec![1.0; shape.iter().product()];
        folder.save("in", &[("x", F64, &[2, 3], &[1.0; 6]), (name, F32, shape, &values)]);
        folder.fails(&format!("run in -o y.safetensors {options}"), message);
    }
    folder.save("in", &[("moments", F64, &[2, 2], &[1.0; 4])]);
    folder.fails("run in -o y.safetensors --step merge", "a merge needs [shards, ..., 3]");
    assert_eq!(folder.read("y.safetensors"), b"earlier");
}
