//! What the commands print on a GPU.

use crate::folder::Folder;

#[test]
#[ignore = "needs a GPU"]
fn auto_takes_the_gpu_and_says_so() {
    let folder = Folder::new();
    assert!(folder.ok("run --random 64,4096 --dtype f16").stderr.starts_with("device: cuda:0 ("));
    folder.fails("run --random 4 --device cuda:999", "there is no GPU 999");
}

#[test]
#[ignore = "needs a GPU"]
fn bench_reports_a_time_beside_a_copy() {
    for (options, bytes) in [
        ("4096,4096 --dtype f16 --scale", 2 * 2 * 4096 * 4096 + 2 * 4096),
        ("1,256,256,64 --groups 32 --channel-axis -1", 2 * 4 * 256 * 256 * 64),
        ("4096,1024 --dtype bf16 --scale --backward", 3 * 2 * 4096 * 1024 + 2 * 2 * 1024 + 2 * 4 * 4096),
        (
            "4096,4096 --dtype bf16 --formula 'y = rms(x) * w * a' --input w:4096 --input a:scalar",
            4 * 4096 * 4096 + 8192,
        ),
        (
            "4096,1024 --dtype bf16 --formula 'y = rms(x) * w' --input w:1024 --backward",
            3 * 2 * 4096 * 1024 + 2 * 2 * 1024 + 4 * 4096,
        ),
        ("1,4096", 2 * 4 * 4096),
    ] {
        let stdout = Folder::new().ok(&format!("bench --shape {options}")).stdout;
        assert!(stdout.contains(&format!(": {bytes} bytes a call")), "{stdout}");
        for name in ["mvnorm", "copy"] {
            let line = stdout.lines().find(|line| line.starts_with(name)).unwrap();
            let numbers: Vec<f64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
            let (microseconds, rate) = (numbers[0], numbers[1]);
            assert!((microseconds * rate * 1e3 / f64::from(bytes) - 1.0).abs() < 0.05, "{stdout}");
        }
    }
}
