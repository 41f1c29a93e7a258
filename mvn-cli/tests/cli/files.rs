//! Reading and writing files.

use safetensors::Dtype::{F32, I16};

use crate::folder::{Folder, npy};

/// With these, y is x.
const IDENTITY: &str = "--no-mean --no-variance --device cpu";

fn encoded(descr: &str, values: &[f64]) -> Vec<u8> {
    let element = |&value: &f64| {
        let mut bytes = match &descr[1..] {
            "f2" => mvn_runtime::half::f16::from_f64(value).to_le_bytes().to_vec(),
            "f4" => (value as f32).to_le_bytes().to_vec(),
            "f8" => value.to_le_bytes().to_vec(),
            _ => (value as i64).to_le_bytes()[..descr[2..].parse().unwrap()].to_vec(),
        };
        if descr.starts_with('>') {
            bytes.reverse();
        }
        bytes
    };
    values.iter().flat_map(element).collect()
}

#[test]
fn every_element_type_in_either_byte_order() {
    let folder = Folder::new();
    let (signed, unsigned) = ([-3.0, 0.0, 100.0], [255.0, 0.0, 128.0]);
    let kinds = [("f2 f4 f8 i1 i2 i4 i8", signed), ("u1 u2 u4 u8", unsigned), ("b1", [1.0, 0.0, 1.0])];
    for (kind, values) in kinds.iter().flat_map(|(kinds, values)| kinds.split(' ').map(move |kind| (kind, values))) {
        for descr in [format!("<{kind}"), format!(">{kind}")] {
            folder.write("x.npy", &npy(&descr, false, "(3,)", &encoded(&descr, values)));
            let stderr = folder.ok(&format!("run x.npy -o y.npy {IDENTITY}")).stderr;
            folder.array("y.npy").assert(if kind == "f2" { "<f2" } else { "<f4" }, &[3], values);
            assert_eq!(stderr.contains("was converted to f32"), !matches!(kind, "f2" | "f4"), "{descr}: {stderr}");
        }
    }
}

#[test]
fn fortran_order() {
    let folder = Folder::new();
    let (a, b, c) = (30, 7, 101);
    let value = |i, j, k| f64::from((i * b + j) * c + k);
    let columns: Vec<_> = (0..a * b * c).map(|n| value(n % a, n / a % b, n / a / b)).collect();
    let rows: Vec<_> = (0..a * b * c).map(f64::from).collect();
    for descr in ["<f4", ">f8"] {
        folder.write("x.npy", &npy(descr, true, "(30, 7, 101)", &encoded(descr, &columns)));
        folder.ok(&format!("run x.npy -o y.npy {IDENTITY}"));
        folder.array("y.npy").assert("<f4", &[30, 7, 101], &rows);
    }
}

#[test]
fn a_lone_tensor_is_x_whatever_its_name() {
    let folder = Folder::new();
    folder.save("in.safetensors", &[("weight", I16, &[2], &[-300.0, 7.0])]);
    let printed = folder.ok(&format!("run in.safetensors -o y.npy {IDENTITY}"));
    assert_eq!(printed.stderr, "note: x is i16, and was converted to f32\n");
    folder.array("y.npy").assert("<f4", &[2], &[-300.0, 7.0]);
}

#[test]
fn values_beyond_f32_are_noted() {
    let folder = Folder::new();
    folder.write("x.npy", &npy("<f8", false, "(3,)", &encoded("<f8", &[1e300, f64::INFINITY, 1.0])));
    assert!(folder.ok("run x.npy -o y.npy").stderr.contains("1 of its values are too large for f32"));
}

#[test]
fn moments_keep_f64_in_npy_files() {
    let folder = Folder::new();
    let moments = [2.0, 1e9 + 0.25, 1.0];
    folder.write("in.npy", &npy(">f8", false, "(1, 3)", &encoded(">f8", &moments)));
    folder.ok("run in.npy -o out.npy --step merge");
    assert_eq!(folder.array("out.npy").values, moments);
}

#[test]
fn the_output_may_replace_the_input() {
    let folder = Folder::new();
    folder.write("x.npy", &npy("<f4", false, "(2,)", &encoded("<f4", &[1.0, 3.0])));
    folder.ok("run x.npy -o x.npy --epsilon 0");
    folder.array("x.npy").assert("<f4", &[2], &[-1.0, 1.0]);
    assert_eq!(folder.names(), ["x.npy"]);
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    let folder = Folder::new();
    folder.save("whole", &[("x", F32, &[4], &[1.0; 4]), ("scale", F32, &[4], &[1.0; 4])]);
    folder.write("y.npy", b"earlier");
    for whole in [folder.read("whole"), npy("<f4", false, "(4,)", &[0; 16])] {
        for len in (0..whole.len()).rev().step_by(3) {
            folder.write("cut", &whole[..len]);
            folder.fails("run cut -o y.npy", "cannot read cut: the file is cut off");
        }
    }
    assert_eq!(folder.read("y.npy"), b"earlier");
    assert_eq!(folder.names(), ["cut", "whole", "y.npy"]);
}

#[test]
fn bad_files_are_refused_by_their_header() {
    let folder = Folder::new();
    let safetensors = |header: &str| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat();
    for (bytes, message) in [
        (npy("<f4", false, "(1000000, 1000000)", &[0; 8]), "x of shape [1000000, 1000000] needs 4000000000128"),
        (npy("<f4", false, "(4294967296, 4294967296)", &[]), "is too large to address"),
        (npy("<f4", false, "(18446744073709551615, 0)", &[]), "is too large to address"),
        (npy("<f4", false, "(-1,)", &[]), "dimension cannot be negative"),
        (npy("<f4", false, "(2,", &[0; 8]), "its header is damaged"),
        (npy("<f4", false, "()", &[0; 4]), "the tensor has 0 axes"),
        (npy("<c8", false, "(1,)", &[0; 8]), "its elements are '<c8'"),
        (npy("<f4", false, &format!("{}1{}", "(".repeat(40), ",)".repeat(40)), &[0; 4]), "its elements are records"),
        (b"\x93NUMPY\x02\0\xf0\xff\xff\xff{".to_vec(), "it claims to have 4294967280 bytes"),
        (npy("|O", false, "(1,)", &[0; 8]), "its elements are '|O'"),
        (safetensors(r#"{"x":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}"#), "cut off"),
        (safetensors(r#"{"x":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,8]}}"#), "invalid shape"),
        (safetensors(r#"{"x":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}"#), "`x` is C64"),
        (safetensors("{}"), "it has no tensor named `x`"),
        ([&[0xff; 8][..], b"{}"].concat(), "claims a header of 18446744073709551615"),
        (b"PK\x03\x04 and so on".to_vec(), "it is a zip archive"),
        (b"1.0,2.0,3.0\n".to_vec(), "neither a .npy nor a .safetensors file"),
    ] {
        folder.write("bad", &bytes);
        folder.fails("run bad -o y.npy", message);
    }
    assert_eq!(folder.names(), ["bad"]);
}

#[cfg(unix)]
#[test]
fn a_write_that_runs_out_of_room_leaves_the_old_output() {
    let folder = Folder::new();
    for output in ["y.npy", "y.safetensors"] {
        folder.write(output, b"earlier");
        let mut limited = std::process::Command::new("sh");
        limited.args(["-c", "ulimit -f 8; exec \"$0\" run --random 64,512 --device cpu -o \"$1\""]);
        limited.arg(crate::folder::binary()).arg(output).current_dir(folder.path(""));
        crate::folder::assert_fails(&mut limited, &format!("cannot write {output}: File too large"));
        assert_eq!(folder.read(output), b"earlier");
    }
    assert_eq!(folder.names(), ["y.npy", "y.safetensors"]);
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = Folder::new();
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    folder.write("real", b"earlier");
    folder.ok("run --random 4 -o new.npy");
    assert_eq!(mode("new.npy"), mode("real"));

    std::fs::set_permissions(folder.path("real"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("real", folder.path("link.npy")).unwrap();
    folder.ok("run --random 4 -o link.npy");
    assert_eq!((folder.read("real"), mode("real")), (folder.read("new.npy"), 0o640));

    symlink("later", folder.path("between")).unwrap();
    symlink("between", folder.path("dangling.npy")).unwrap();
    folder.ok("run --random 4 -o dangling.npy");
    assert_eq!(folder.read("later"), folder.read("new.npy"));

    symlink("circle.npy", folder.path("circle.npy")).unwrap();
    folder.fails("run --random 4 -o circle.npy", "its links lead to no file");
}

#[test]
fn the_name_that_safetensors_reserves_is_refused() {
    let folder = Folder::new();
    folder.fails("run --random 4 --formula __metadata__=rms(x) -o y.safetensors", "reserves the name __metadata__");
    assert!(folder.names().is_empty());
}

#[cfg(target_os = "linux")]
#[test]
fn memory_stays_within_input_and_output_and_a_quarter() {
    const BYTES: usize = 48 << 20;
    let folder = Folder::new();
    let data = encoded("<f4", &[1.0, 2.0, 7.0]).repeat(BYTES / 12);
    for (fortran_order, options) in [(false, "-o y.safetensors"), (true, "-o y.npy --axes 0,1")] {
        folder.write("x.npy", &npy("<f4", fortran_order, "(3072, 4096)", &data));
        let peak = peak_memory(&folder, &format!("run x.npy --check --device cpu {options}"));
        assert!((BYTES..2 * BYTES * 5 / 4).contains(&peak), "{options}: {peak} bytes");
    }
    // x, dy, y and dx; then a scale and its gradient that are as large; then sets so short that their statistics are.
    for (input, tensors) in [("1536,4096 --scale", 4), ("1536,4096 --scale=1536,4096", 6), ("3145728,2 --scale", 4)] {
        let peak = peak_memory(&folder, &format!("run --random {input} --backward --device cpu"));
        assert!((BYTES..tensors * BYTES / 2 * 5 / 4).contains(&peak), "{input}: {peak} bytes");
    }
}

#[cfg(target_os = "linux")]
fn peak_memory(folder: &Folder, line: &str) -> usize {
    let mut child = folder.command(line).stdout(std::process::Stdio::null()).spawn().unwrap();
    let (status, mut peak) = (format!("/proc/{}/status", child.id()), 0);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(&status).unwrap_or_default();
        let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak = kilobytes.map_or(peak, |kilobytes| kilobytes.trim().parse::<usize>().unwrap() << 10);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success());
    peak
}
