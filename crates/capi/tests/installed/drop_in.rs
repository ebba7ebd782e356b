//! The installed drop-in `libnccl.so.2`: where it is, and how it follows NCCL's variables.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::prefix::{PREFIX, Program, RANKS, icclrun_with, source, succeed};

const IN_USE: &str = "is in use in place of NCCL";

fn build() -> Program {
    Program::build(&source("drop_in.c"), &["-ldl".into()])
}

/// What `program` prints with the prefix's `library` and only these `variables`.
fn alone(program: &Program, library: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(program.path());
    succeed(command.arg(PREFIX.join(library)).env_clear().envs(variables.iter().copied()))
}

#[test]
fn a_program_gets_it_only_from_the_switch_and_one_rank_says_so() {
    let link = PREFIX.join("lib/infiniccl/libnccl.so");
    assert_eq!(fs::read_link(link).unwrap(), Path::new("libnccl.so.2"));
    let (program, home) = (build(), TempDir::new().unwrap());
    for name in ["libnccl.so.2", "libnccl.so"] {
        let printed = |flags| {
            let mut job = icclrun_with(flags, program.path());
            succeed(job.arg(name).env("HOME", home.path()).env_remove("NCCL_DEBUG"))
        };
        assert!(!printed(&[]).contains(IN_USE));
        let printed = printed(&["--nccl"]);
        assert_eq!(printed.matches("result 0").count(), RANKS, "{printed}");
        assert_eq!(printed.matches(IN_USE).count(), 1, "{printed}");
    }
}

#[test]
fn only_it_follows_nccls_variables_and_ours_win() {
    let program = build();
    let (drop_in, c_library) = ("lib/infiniccl/libnccl.so.2", "lib/libinfiniccl.so");
    for level in ["VERSION", "warn", "Info", "TRACE"] {
        let debug = ("NCCL_DEBUG", level);
        assert!(alone(&program, drop_in, &[debug]).contains(IN_USE), "{level}");
        assert_eq!(alone(&program, drop_in, &[debug, ("INFINICCL_LOG", "warn")]), "result 0\n");
        assert_eq!(alone(&program, c_library, &[debug]), "result 0\n");
    }
    let absent = ("NCCL_SOCKET_IFNAME", "=absent");
    let printed = alone(&program, drop_in, &[absent]);
    assert!(printed.contains(absent.0) && !printed.contains("result 0"), "{printed}");
    let ours = ("INFINICCL_SOCKET_IFNAME", "lo");
    assert_eq!(alone(&program, drop_in, &[absent, ours]), "result 0\n");
    assert_eq!(alone(&program, c_library, &[absent]), "result 0\n");
}

#[test]
fn its_log_goes_to_nccls_debug_file() {
    let (program, directory) = (build(), TempDir::new().unwrap());
    let with_file = |name: &str| {
        let pattern = format!("{}/{name}", directory.path().display());
        let variables = [("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_FILE", &*pattern)];
        alone(&program, "lib/infiniccl/libnccl.so.2", &variables)
    };
    assert_eq!(with_file("log.%p"), "result 0\n");
    let file = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
    let (log, pid) = (fs::read_to_string(&file).unwrap(), file.extension().unwrap().display());
    assert!(log.contains(&format!("pid {pid}: ")) && log.contains(IN_USE), "{log}");
    let printed = with_file("absent/log");
    assert!(printed.contains("open NCCL_DEBUG_FILE") && printed.contains(IN_USE), "{printed}");
}
