//! `--nccl`, with a few lines of C as a stand-in for the drop-in.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use iccl_tests::Hosts;
use iccl_tests::launchers::Mpi;
use tempfile::TempDir;

use crate::compatibility::project;
use crate::harness::{ICCLRUN, run, write_script};

const DROP_IN: &str = "int infinicclNcclDropIn; int ncclOwnVersion(void) { return 23203; }";

/// Prints the one file that a rank gets in every way of asking for NCCL.
const PROBE: &str = r#"
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <stdio.h>
    #include <stdlib.h>
    int main(void) {
        void *marker = dlsym(RTLD_DEFAULT, "infinicclNcclDropIn");
        const char *names[] = {"libnccl.so.2", "libnccl.so", getenv("VLLM_NCCL_SO_PATH"),
                               getenv("SGLANG_NCCL_SO_PATH")};
        for (int i = 0; i < 4; i++) {
            void *library = names[i] ? dlopen(names[i], RTLD_NOW) : NULL;
            if (!library || dlsym(library, "infinicclNcclDropIn") != marker) return 10 + i;
        }
        Dl_info info;
        return !marker || !dladdr(marker, &info) || puts(realpath(info.dli_fname, NULL)) < 0;
    }"#;

const PLACES: [(&str, usize); 4] =
    [("-n 2", 2), ("-H localhost:2", 2), ("--launcher ssh", 2), ("--launcher none", 1)];

/// A directory for installations, which is also the home directory.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().canonicalize().unwrap().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn compile(&self, path: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (path, file) = (self.path(path), self.path("source.c"));
        fs::write(&file, source).unwrap();
        run(Command::new("cc").arg(file).args(flags).arg("-o").arg(&path)).lines();
        path
    }

    fn nccl(&self, path: &str, source: &str, flags: &[&str]) -> PathBuf {
        let shared = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"];
        self.compile(path, source, &[&shared, flags].concat())
    }

    /// Copies `icclrun`, since it would see through a symbolic link.
    fn install_icclrun(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        run(Command::new("cp").arg(ICCLRUN).arg(&path)).lines();
        path
    }

    /// Lays `prefix` out as `scripts/install.sh` does, and returns `icclrun` and the drop-in.
    fn install(&self, prefix: &str) -> (PathBuf, PathBuf) {
        let drop_in = self.nccl(&format!("{prefix}/lib/infiniccl/libnccl.so.2"), DROP_IN, &[]);
        symlink("libnccl.so.2", drop_in.with_extension("")).unwrap();
        (self.install_icclrun(&format!("{prefix}/bin/icclrun")), drop_in)
    }

    fn command(&self, icclrun: &Path, flags: &str) -> Command {
        let mut command = Command::new(icclrun);
        command.args(flags.split(' ')).env("HOME", self.0.path()).stdin(Stdio::null());
        command.env_remove("LD_PRELOAD").env_remove("LD_LIBRARY_PATH").env_remove("INFINICCL_LOG");
        command
    }
}

#[test]
fn ranks_get_the_drop_in_of_any_installation_by_every_name() {
    let (home, project) = (Home::new(), project(""));
    let probe = home.compile("probe", PROBE, &["-ldl"]);
    let built = (
        home.install_icclrun("debug/icclrun"),
        home.nccl("debug/libinfiniccl_nccl.so", DROP_IN, &[]),
    );
    for (icclrun, drop_in) in [home.install("plain"), home.install("a b:$LIB"), built] {
        for (place, ranks) in PLACES {
            let mut command = home.command(&icclrun, &format!("--nccl {place}"));
            let outcome = run(command.arg(&probe).current_dir(&project));
            assert_eq!(outcome.lines(), vec![drop_in.to_str().unwrap(); ranks], "{place}");
        }
        let printed = run(&mut home.command(&icclrun, "--nccl-path")).lines().concat();
        assert!(!printed.contains([' ', ':']), "{printed}");
        assert_eq!(fs::canonicalize(printed).unwrap(), drop_in);
    }
}

#[test]
fn the_users_own_libraries_stay_and_only_an_nccl_comes_later() {
    let home = Home::new();
    let (icclrun, drop_in) = home.install("prefix");
    let theirs = home.nccl("libnccl.so.2", "int theirs;", &[]);
    let (ours, directory) = (drop_in.display(), drop_in.parent().unwrap().display());
    let preload = format!("libm.so.6 {}", theirs.display());
    let project = project(&format!(", backend_env: {{LD_PRELOAD: '{preload}'}}"));
    for (place, ranks) in PLACES {
        let mut command =
            home.command(&icclrun, &format!("--nccl {place} -x LD_LIBRARY_PATH=/own"));
        command.args([
            "sh",
            "-c",
            "echo $LD_PRELOAD ${LD_LIBRARY_PATH%%:*} ${LD_LIBRARY_PATH##*:}",
        ]);
        command.envs((!place.contains("launcher")).then_some(("LD_PRELOAD", &preload)));
        let outcome = run(command.current_dir(&project));
        let start = format!("libm.so.6:{ours}:{} {directory} ", theirs.display());
        assert_eq!(outcome.lines().len(), ranks);
        assert!(outcome.lines().iter().all(|line| line.starts_with(&start)), "{outcome:?}");
        assert!(place.contains("launcher") || outcome.stdout.ends_with(" /own\n"), "{outcome:?}");
    }
}

#[test]
fn no_rank_starts_without_a_drop_in_that_can_be_preloaded() {
    let (home, project) = (Home::new(), project(""));
    let (lacking, (spaced, _)) = (home.install_icclrun("bare/bin/icclrun"), home.install("a b"));
    for (icclrun, cause) in [
        (lacking, "bare/lib/infiniccl/libnccl.so.2 or "),
        (spaced, "LD_PRELOAD cannot hold a path with a space"),
    ] {
        for (place, _) in PLACES {
            let mut command = home.command(&icclrun, &format!("--nccl {place} echo started"));
            let outcome = run(command.env("HOME", "/dev/null").current_dir(&project));
            outcome.assert_failed(1, &[cause]);
            assert_eq!(outcome.stdout, "");
        }
    }
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn each_node_uses_its_own_installation_and_gets_nccls_variables() {
    let (home, hosts) = (Home::new(), Hosts::new(2));
    let probe = home.compile("probe", PROBE, &["-ldl"]);
    let program = write_script(&home.path("rank"), &format!("echo $NCCL_DEBUG $({probe:?})"));
    let installations = ["first", "second"].map(|dir| home.install(&format!("{dir}/install/cpu")));
    let node = |index: usize, dir| {
        format!("{{ip: {}, type: cpu, slots: 1, dir: {:?}}}", hosts[index].name, home.path(dir))
    };
    let file = home.path("cluster.yaml");
    let nodes = [node(0, "first"), node(1, "second")].join(", ");
    fs::write(&file, format!("common_dir: /srv\nnodes: [{nodes}]")).unwrap();
    let expected = installations.each_ref().map(|(_, it)| format!("WARN {}", it.display()));
    for launcher in ["ssh", "ompi", "mpich"] {
        let mut command = hosts[0].command(&installations[0].0);
        command.envs([Mpi::Open, Mpi::Mpich].into_iter().flat_map(|mpi| mpi.environment(&hosts)));
        command.env("INFINICCL_REMOTE_SHELL", hosts.ssh()).env("NCCL_DEBUG", "WARN");
        command.args(["--nccl", "--launcher", launcher, "-c"]).args([&file, &program]);
        assert_eq!(run(command.stdin(Stdio::null())).lines(), expected, "{launcher}");
    }
}

/// How the library finds a vendor's NCCL behind the drop-in. `icclrun --info` shows its version.
#[cfg(feature = "all-devices")]
mod devices {
    use std::env;

    use iccl_standins::{Standin, Vendor};

    use super::*;

    /// An NCCL 2.99.`patch`, which gets its version from a function that the drop-in has too. It
    /// depends on the stand-in for its other functions.
    fn real(home: &Home, path: &str, patch: u32, binding: &str) -> PathBuf {
        let source = format!(
            "int ncclOwnVersion(void) {{ return 29900 + {patch}; }}
             int ncclGetVersion(int *version) {{ *version = ncclOwnVersion(); return 0; }}"
        );
        let rest = Standin::new(Vendor::Nvidia).directory().join("libnccl.so.2");
        home.nccl(path, &source, &[binding, "-Wl,--no-as-needed", rest.to_str().unwrap()])
    }

    #[test]
    fn the_real_nccl_is_found_and_calls_itself() {
        let home = Home::new();
        let [drop_in, copy] = ["ours", "copy"].map(|it| format!("{it}/libnccl.so.2"));
        let [drop_in, copy] = [drop_in, copy].map(|path| home.nccl(&path, DROP_IN, &[]));
        let loaded = real(&home, "torch/libnccl.so.2.99", 1, "-Wl,-z,now,-z,relro");
        let named = real(&home, "named.so", 2, "-fno-plt");
        real(
            &home,
            "venv/lib/python3.9/site-packages/nvidia/nccl/lib/libnccl.so.2",
            3,
            "-Wl,-z,lazy",
        );
        let python = home.path("venv/bin/python3");
        symlink(ICCLRUN, &python).unwrap();

        let whole = Standin::new(Vendor::Nvidia);
        let bare = whole.clone().without_collectives();
        let info = |program: &Path, standin: &Standin, preloads: &[&PathBuf], named: &Path| {
            let directories = [copy.parent().unwrap().into(), standin.directory()];
            let mut command = home.command(program, "--info");
            command.envs(standin.env()).env("INFINICCL_REAL_NCCL", named);
            command.env("LD_LIBRARY_PATH", env::join_paths(directories).unwrap());
            let outcome = run(command.env("LD_PRELOAD", env::join_paths(preloads).unwrap()));
            outcome.lines().into_iter().find(|line| line.starts_with("nvidia")).unwrap().to_owned()
        };
        let (icclrun, unset) = (Path::new(ICCLRUN), Path::new(""));
        for (line, expected) in [
            (info(icclrun, &whole, &[&drop_in], unset), "NCCL 2.28.3"),
            (info(icclrun, &whole, &[], unset), "NCCL 2.28.3"),
            (info(icclrun, &whole, &[&drop_in, &loaded], unset), "NCCL 2.99.1"),
            (info(icclrun, &whole, &[&drop_in, &loaded], &named), "NCCL 2.99.2"),
            (info(icclrun, &whole, &[&drop_in], &copy), "libnccl.so.2: is InfiniCCL's drop-in"),
            (info(&python, &bare, &[&drop_in], unset), "NCCL 2.99.3"),
        ] {
            assert!(line.contains(expected), "{expected}: {line}");
        }
    }
}
