//! Each way to build against the prefix, and what the shared library shows of itself.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::prefix::{
    PREFIX, Program, expect_on_every_rank, icclrun, in_repository, install_script, plain_flags,
    source, succeed,
};

const EXAMPLE: &str = "examples/c/all_reduce.c";
const EXAMPLE_PRINTS: &str = "of 3: the mean starts with 2\n";

fn pkg_config(arguments: &[&str]) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")).args(arguments).arg("infiniccl");
    let words = succeed(&mut command).replace("\\ ", "\0");
    words.split_whitespace().map(|word| word.replace('\0', " ")).collect()
}

fn dynamic_section(file: &std::path::Path) -> String {
    succeed(Command::new("readelf").env("LC_ALL", "C").arg("-d").arg(file))
}

#[test]
fn the_example_runs_with_and_without_a_launcher() {
    let program = Program::build(&in_repository(EXAMPLE), &plain_flags());
    expect_on_every_rank(&mut icclrun(program.path()), EXAMPLE_PRINTS);
    let alone = succeed(Command::new(program.path()).env_clear());
    assert_eq!(alone, "rank 0 of 1: the mean starts with 0\n");
}

#[test]
fn each_of_infiniccls_headers_serves_alone() {
    let directory = TempDir::new().unwrap();
    let source = directory.path().join("user.c");
    for (header, name) in [
        ("infiniccl/comm.h", "infinicclFinalize()"),
        ("infiniccl/data_type.h", "infinicclInt8"),
        ("infiniccl/return_status.h", "infinicclSuccess"),
    ] {
        let text = format!("#include <{header}>\nint main(void) {{ return {name}; }}\n");
        fs::write(&source, text).unwrap();
        succeed(&mut Command::new(Program::build(&source, &plain_flags()).path()));
    }
}

#[test]
fn the_archive_links_with_the_libraries_that_are_listed_for_it() {
    let package = fs::read_to_string(PREFIX.join("lib/pkgconfig/infiniccl.pc")).unwrap();
    let listed = package.lines().find_map(|line| line.strip_prefix("Libs.private:")).unwrap();
    let mut flags = plain_flags();
    *flags.last_mut().unwrap() = "-l:libinfiniccl.a".into();
    flags.extend(listed.split_whitespace().map(String::from));
    let program = Program::build(&in_repository(EXAMPLE), &flags);
    assert!(!dynamic_section(&program.path()).contains("libinfiniccl"));
    expect_on_every_rank(&mut icclrun(program.path()), EXAMPLE_PRINTS);
}

#[test]
#[ignore = "needs a C++ compiler and pkg-config"]
fn a_cxx_program_builds_with_pkg_config() {
    assert_eq!(pkg_config(&["--modversion"]), [env!("CARGO_PKG_VERSION")]);
    let program = Program::build(&source("compatible.cc"), &pkg_config(&["--cflags", "--libs"]));
    expect_on_every_rank(&mut icclrun(program.path()), "passed");
}

#[test]
#[ignore = "needs cmake and a C++ compiler"]
fn cmake_finds_the_package() {
    let build = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut configure = Command::new("cmake");
    configure.arg("-S").arg(source(".")).arg("-B").arg(build.path());
    succeed(configure.arg(format!("-DCMAKE_PREFIX_PATH={}", PREFIX.display())));
    succeed(Command::new("cmake").arg("--build").arg(build.path()));
    expect_on_every_rank(&mut icclrun(build.path().join("example/all_reduce")), EXAMPLE_PRINTS);
    expect_on_every_rank(&mut icclrun(build.path().join("compatible")), "passed");
}

#[test]
fn the_library_survives_dlclose() {
    let flags = [format!("-I{}/include", PREFIX.display()), "-ldl".into(), "-Wno-pedantic".into()];
    let program = Program::build(&source("dlopen.c"), &flags);
    expect_on_every_rank(icclrun(program.path()).arg(PREFIX.join("lib/libinfiniccl.so")), "passed");
}

#[test]
fn the_library_has_infiniccls_soname_and_is_never_unloaded() {
    let library = PREFIX.join("lib/libinfiniccl.so");
    let section = dynamic_section(&library);
    assert!(section.contains("soname: [libinfiniccl.so]"), "{section}");
    assert!(section.contains("NODELETE"), "{section}");
}

#[test]
fn the_benchmark_is_installed() {
    let version = succeed(Command::new(PREFIX.join("bin/iccl-bench")).arg("--version"));
    assert!(version.contains(env!("CARGO_PKG_VERSION")), "{version}");
}

#[test]
fn the_script_refuses_a_missing_prefix_and_installs_nothing_from_a_failed_build() {
    let directory = TempDir::new().unwrap();
    let refusal = |arguments: &[&str]| {
        let output = install_script().current_dir(&directory).args(arguments).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal(&[]).contains("usage"));
    assert!(refusal(&["--release"]).contains("usage"));
    assert!(refusal(&["prefix", "--features", "absent"]).contains("absent"));
    assert_eq!(fs::read_dir(directory.path().join("prefix/bin")).unwrap().count(), 0);
}

#[test]
fn the_script_leaves_infinicores_library_alone() {
    let prefix = TempDir::new().unwrap();
    let library = prefix.path().join("lib/libinfiniccl.so");
    let header = prefix.path().join("include/infiniccl.h");
    for (file, text) in [(&library, "theirs"), (&header, "infiniStatus_t infinicclCommInitAll();")]
    {
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let output = install_script().arg(prefix.path()).env("CARGO", "false").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8(output.stderr).unwrap().contains("InfiniCore"));
    assert_eq!(fs::read_to_string(library).unwrap(), "theirs");
}
