//! One installation for all tests, and programs that are built against it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::time::Duration;

use iccl_tests::command::{output_of, output_within};
use tempfile::TempDir;

pub(crate) const RANKS: usize = 3;

/// Its name has a space, and the script is given it as a relative path.
pub(crate) static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    install("a prefix");
    scratch().join("a prefix")
});

/// The first installation compiles the library and all its dependencies.
const BUILD_LIMIT: Duration = Duration::from_secs(3600);

fn scratch() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi")
}

/// Installs under `prefix`. All installations share one build.
pub(crate) fn install(prefix: impl AsRef<OsStr>) {
    fs::create_dir_all(scratch()).unwrap();
    // Some runners give each test a process.
    let lock = File::create(scratch().join("lock")).unwrap();
    lock.lock().unwrap();
    // In the workspace's target directory, this would replace programs that other tests are running.
    let flags = ["--target-dir", "a build", "--profile=dev", "--config=profile.dev.opt-level=0"];
    let mut script = install_script();
    script.current_dir(scratch()).arg(prefix).arg("--features=nccl,metax").args(flags);
    // This builds nothing more, but makes Cargo put the rlib where `build_rust` looks for it.
    script.arg("--package=comm");
    let output = output_within(&mut script, BUILD_LIMIT);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Compiles a Rust program against the `comm` that was built for [`PREFIX`], with every warning an
/// error. Cargo would build all the dependencies again.
pub(crate) fn build_rust(source: &Path, executable: &Path) {
    let built = PREFIX.with_file_name("a build").join("debug");
    let mut command = Command::new("rustc");
    command.args(["--edition=2024", "--deny=warnings", "-Cstrip=debuginfo"]);
    command.arg(format!("-Ldependency={}/deps", built.display()));
    command.arg(format!("--extern=comm={}/libcomm.rlib", built.display()));
    succeed(command.arg(source).arg("-o").arg(executable));
}

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub(crate) fn source(name: &str) -> PathBuf {
    in_repository("crates/capi/tests/installed/programs").join(name)
}

pub(crate) fn install_script() -> Command {
    Command::new(in_repository("scripts/install.sh"))
}

/// What a command that must succeed prints: its output, then its errors.
pub(crate) fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = output_of(command);
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{command:?}: {status}\n{printed}");
    printed
}

/// Runs `program` as [`RANKS`] ranks, which find the library only by what was linked into them.
pub(crate) fn icclrun(program: impl AsRef<OsStr>) -> Command {
    icclrun_with(&[], program)
}

/// Like [`icclrun`], with more `flags`.
pub(crate) fn icclrun_with(flags: &[&str], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(PREFIX.join("bin/icclrun"));
    command
        .env("INFINICCL_TIMEOUT", "60")
        .env("INFINICCL_DEVICE", "cpu")
        .env_remove("LD_LIBRARY_PATH")
        .env_remove("INFINICCL_LOG");
    command.args(["-n", &RANKS.to_string()]).args(flags).arg(program);
    command
}

/// Runs `job`, each of whose ranks must print `text`.
pub(crate) fn expect_on_every_rank(job: &mut Command, text: &str) {
    let printed = succeed(job);
    assert_eq!(printed.matches(text).count(), RANKS, "{job:?}\n{printed}");
}

/// An executable, until this is dropped.
pub(crate) struct Program(TempDir);

impl Program {
    /// Compiles C as C99, or C++ as C++11, with every warning an error.
    pub(crate) fn build(source: &Path, flags: &[String]) -> Self {
        let program = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let is_c = source.extension().unwrap() == "c";
        let (compiler, standard) = if is_c { ("cc", "-std=c99") } else { ("c++", "-std=c++11") };
        let mut command = Command::new(compiler);
        command.args([standard, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread"]);
        command.arg(source).args(flags).arg(format!("-Wl,-rpath,{}/lib", PREFIX.display()));
        succeed(command.arg("-o").arg(program.path()));
        program
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.0.path().join("program")
    }
}

/// The flags for the shared library, written out by hand.
pub(crate) fn plain_flags() -> Vec<String> {
    let prefix = PREFIX.display();
    vec![format!("-I{prefix}/include"), format!("-L{prefix}/lib"), "-linfiniccl".into()]
}
