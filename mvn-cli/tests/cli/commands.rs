//! What the commands print, with no GPU.

use crate::folder::{Folder, assert_fails};

fn without_gpu(folder: &Folder, line: &str) -> std::process::Command {
    let mut command = folder.command(line);
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

#[test]
fn only_auto_falls_back_to_the_cpu_and_says_so() {
    let folder = Folder::new();
    let output = without_gpu(&folder, "run --random 4,64").output().unwrap();
    assert!(output.status.success());
    assert!(output.stderr.starts_with(b"device: cpu ("));
    assert!(output.stdout.starts_with(b"y: largest error "));
    assert_fails(&mut without_gpu(&folder, "run --random 4,64 --device cuda"), "or use the CPU");
    assert_fails(&mut without_gpu(&folder, "bench --shape 4,64"), "bench needs an NVIDIA GPU");
}

#[test]
fn random_data_is_seeded_and_off_centre() {
    let folder = Folder::new();
    let means = |options| {
        folder.ok(&format!("run --random 2,60000 --stats -o out.safetensors --device cpu {options}"));
        folder.tensor("out.safetensors", "mean").values
    };
    let first = means("");
    assert!(first.iter().all(|mean| (mean - 3.0).abs() < 0.1) && first[0] != first[1], "{first:?}");
    assert_eq!(means(""), first);
    assert_ne!(means("--seed 1"), first);
}

#[test]
fn emit_prints_what_the_library_plans() {
    use mvn_runtime::{DType, Gpu, Layout, Norm};

    let ptx = Folder::new().ok("emit --shape 64,4096 --dtype f16 --scale --no-mean --arch sm_80 --block 256").stdout;
    let layout = Layout::new(DType::F16, &[64, 4096]).scale(DType::F16, &[4096]);
    assert_eq!(ptx, Norm::rms().block(256).ptx(&Gpu::typical(80).unwrap(), &layout).unwrap());
    assert_eq!(ptx.matches(".target sm_").count(), 1);
    let launch = ptx.lines().find(|line| line.starts_with("// launch ")).unwrap();
    assert!(launch.contains("grid (") && launch.contains("block (256, 1, 1)"), "{launch}");
}

#[test]
fn emit_prints_the_backward_plan_alone() {
    use mvn_runtime::DType::{BF16, F32};
    use mvn_runtime::{Gpu, Layout, Norm, Step};

    let ptx =
        Folder::new().ok("emit --shape 64,512 --dtype bf16 --scale --scale-dtype f32 --residual --backward").stdout;
    let x = [64, 512];
    let layout = Layout::new(BF16, &x).scale(F32, &[512]).residual(BF16, &x).dsum(BF16, &x).dx(BF16).dscale(F32);
    assert_eq!(ptx, Norm::layer().step(Step::Backward).ptx(&Gpu::typical(90).unwrap(), &layout).unwrap());
    assert_eq!(ptx.matches(".target sm_").count(), 1);
}

#[test]
fn emit_follows_the_options() {
    let folder = Folder::new();
    let options =
        ["", "--bias", "--residual", "--stats", "--arch sm_75", "--step moments", "--step merge", "--step apply"];
    let texts = options.map(|option| folder.ok(&format!("emit --shape 8,512 --dtype bf16 {option}")).stdout);
    assert_eq!(texts.iter().collect::<std::collections::HashSet<_>>().len(), options.len());
}

#[test]
fn emit_prints_the_portable_plan() {
    use mvn_runtime::{DType, Gpu, Layout, Norm};

    let emit = |option| Folder::new().ok(&format!("emit --shape 2,320,64,64 --dtype f16 --groups 32 {option}")).stdout;
    let layout = Layout::new(DType::F16, &[2, 320, 64, 64]);
    assert_eq!(emit("--portable"), Norm::group(32).portable(true).ptx(&Gpu::H100, &layout).unwrap());
    assert_ne!(emit("--portable"), emit(""));
}

#[test]
fn lists_may_have_spaces() {
    let folder = Folder::new();
    let output = folder.command("emit").args(["--shape", "4, 6, 8", "--axes", "0, -1"]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), folder.ok("emit --shape 4,6,8 --axes 0,-1").stdout);
}
