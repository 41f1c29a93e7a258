//! An old driver, too little memory, too few threads and an interrupt.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use crate::folder::{Folder, assert_fails, binary};

/// Runs `line` from a shell that has run `setting`.
fn after(setting: &str, line: &str, folder: &Folder) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setting}; exec \"$0\" {line}")]).arg(binary()).current_dir(folder.path(""));
    command
}

#[test]
fn bench_needs_no_more_than_the_oldest_driver() {
    let stand_in = mvn_tests::stand_in::build(env!("CARGO_TARGET_TMPDIR"), "memory");
    let output = Folder::new().command("bench --shape 8,64").env("LD_LIBRARY_PATH", stand_in).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    // Every replay of four calls takes the stand-in a millisecond.
    assert!(output.status.success() && text.contains("mvnorm     250.00 us"), "{text}");
}

#[test]
fn fewer_threads_do_the_work_where_not_all_can_start() {
    let (folder, line) = (Folder::new(), "run --random 400,4000 --backward --scale --device cpu");
    let expected = folder.ok(line).stdout;
    // No system grants the second a stack, so it stands for any refusal of a thread.
    for setting in ["ulimit -v 1000000; export RAYON_NUM_THREADS=128", "export RUST_MIN_STACK=1000000000000000000"] {
        let output = after(setting, line, &folder).output().unwrap();
        assert!(output.status.success(), "{setting}: {output:?}");
        assert_eq!(output.stdout, expected.as_bytes());
    }
}

/// The first has no room for the simulator's copy of x, and the second none for its record of accesses.
#[test]
fn the_simulator_says_when_memory_runs_out() {
    for shape in ["4000,4000", "1500,4000"] {
        let line = format!("run --random {shape} --device sim");
        assert_fails(&mut after("ulimit -v 280000", &line, &Folder::new()), "not enough memory for the simulator");
    }
}

/// Sends `signal` while the output is half written.
#[allow(unsafe_code)]
fn interrupted(setting: &str, signal: i32, folder: &Folder) -> ExitStatus {
    let mut command = after(setting, "run x.npy -o y.npy --device cpu", folder);
    // SAFETY: a forked child may call `signal`. Tests that run in the background would pass an ignored SIGINT on.
    let command = unsafe {
        command.pre_exec(move || {
            libc::signal(signal, libc::SIG_DFL);
            Ok(())
        })
    };
    let mut child = command.spawn().unwrap();
    let is_begun = |name: &String| name.starts_with('.') && folder.path(name).metadata().is_ok_and(|it| it.len() > 0);
    while !folder.names().iter().any(is_begun) {
        assert!(child.try_wait().unwrap().is_none(), "it ended before its write was seen");
    }
    // SAFETY: the process is our child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
    child.wait().unwrap()
}

#[test]
fn an_interrupted_write_leaves_nothing_behind() {
    const BYTES: usize = 256 << 20;
    let folder = Folder::new();
    folder.write("x.npy", &crate::folder::npy("<f4", false, "(16384, 4096)", &vec![0; BYTES]));
    folder.write("y.npy", b"earlier");
    for signal in [libc::SIGINT, libc::SIGTERM] {
        assert_eq!(interrupted("true", signal, &folder).signal(), Some(signal));
        assert_eq!((folder.names(), folder.read("y.npy")), (vec!["x.npy".into(), "y.npy".into()], b"earlier".into()));
    }
    assert!(interrupted("trap '' HUP", libc::SIGHUP, &folder).success());
    assert!(folder.path("y.npy").metadata().unwrap().len() > BYTES as u64);
}
