//! Jobs from a cluster file, on hosts that are network namespaces.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use iccl_tests::launchers::{Mpi, run};
use iccl_tests::{Hosts, Outcome};

use crate::harness::ICCLRUN;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
pub(crate) const LAUNCHERS: [&str; 3] = ["ssh", "ompi", "mpich"];

/// For the start of a script that ends at once. MPICH's launcher dies of SIGPIPE if rank 0 has gone
/// by the time that it forwards the end of the input.
pub(crate) const READ_INPUT: &str = r#"[ "${PMI_RANK-}" != 0 ] || cat >/dev/null"#;

/// Writes a cluster file of `slots` ranks on every host, and returns `program` on the first host.
pub(crate) fn on_cluster(hosts: &Hosts, program: &str, slots: usize, keys: &str) -> Command {
    let nodes =
        hosts.iter().map(|host| format!("  - {{ip: {}, type: cpu, slots: {slots}}}\n", host.name));
    let file = hosts.directory().join("cluster.yaml");
    fs::write(&file, format!("{keys}\nnodes:\n{}", String::from_iter(nodes))).unwrap();
    let mut command = hosts[0].command(program);
    // Cargo finds its toolchain there.
    command.envs(std::env::home_dir().map(|home| ("HOME", home)));
    command.envs([Mpi::Open, Mpi::Mpich].into_iter().flat_map(|mpi| mpi.environment(hosts)));
    command.env("INFINICCL_REMOTE_SHELL", hosts.ssh()).arg("--config").arg(file);
    command
}

fn icclrun(hosts: &Hosts, slots: usize, keys: &str, arguments: &[&str]) -> Outcome {
    let mut command = on_cluster(hosts, ICCLRUN, slots, keys);
    command.args(arguments);
    run([command])
}

/// The examples are built with the workspace, beside `icclrun`.
pub(crate) fn example(name: &str) -> String {
    let path = Path::new(ICCLRUN).with_file_name(name);
    assert!(path.exists(), "build the examples first: cargo build --workspace");
    path.display().to_string()
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn sixteen_ranks_gather_4_mib_each_on_two_hosts() {
    let hosts = Hosts::new(2);
    for launcher in LAUNCHERS {
        let outcome =
            icclrun(&hosts, 8, "common_dir: /srv", &["--launcher", launcher, &example("gather")]);
        outcome.assert_success().assert_printed(0, "rank 0 of 16: gathered 4 MiB");
    }
    assert!(hosts[1].traffic().sent > 3 * 8 * (4 << 20));
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn text_stays_text_on_every_node() {
    const TEXT: &str = r#"a  'b' "c" $(touch oops) `id` $HOME \ ; * : -n"#;
    let hosts = Hosts::new(2);
    let directory = hosts.directory().join("it's $(odd) here");
    let program = directory.join("build/cpu/show me");
    fs::create_dir_all(program.parent().unwrap()).unwrap();
    let show = r#"printf '<%s|%s|%s|%s>\n' "$(uname -n)" "$VALUE" "$@""#;
    fs::write(&program, format!("#!/bin/sh\n{READ_INPUT}\n{show}\n")).unwrap();
    fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let value = TEXT.replace("$HOME", "$$HOME");
    let keys = format!("common_dir: {directory:?}\nbackend_env: {{VALUE: {value:?}}}");
    for launcher in LAUNCHERS {
        let outcome = icclrun(&hosts, 1, &keys, &["--launcher", launcher, "show me", TEXT, ":"]);
        for host in hosts.iter() {
            outcome.assert_success().assert_printed(0, &format!("<{}|{TEXT}|{TEXT}|:>", host.name));
        }
    }
}

#[test]
#[ignore = "needs root and torch"]
fn pytorch_finds_its_store_on_the_first_node() {
    let script = "import torch.distributed as dist
store, rank, size = next(dist.rendezvous('env://'))
store.set(str(rank), 'here')
print(rank, 'sees', store.get(str(1 - rank)))
store.set('done', '') if rank == 1 else store.get('done')";
    let tools = format!("{REPOSITORY}/target/tools/bin/python");
    let arguments = ["--launcher", "ssh", &tools, "-c", script];
    let outcome = icclrun(&Hosts::new(2), 1, "common_dir: /srv", &arguments);
    outcome.assert_success().assert_printed(0, "1 sees b'here'");
}

#[test]
#[ignore = "needs root and both MPIs"]
fn all_ranks_get_one_fresh_secret_and_the_users_rendezvous() {
    let hosts = Hosts::new(2);
    for launcher in LAUNCHERS {
        let mut command = on_cluster(&hosts, ICCLRUN, 1, "common_dir: /");
        command.envs([("INFINICCL_JOB_SECRET", "outer"), ("INFINICCL_RENDEZVOUS", "a:1")]);
        let script = "echo ${#INFINICCL_JOB_SECRET} $INFINICCL_RENDEZVOUS $INFINICCL_JOB_SECRET";
        command.args(["--launcher", launcher, "/bin/sh", "-c", &format!("{READ_INPUT}; {script}")]);
        let outcome = run([command]);
        let lines = Vec::from_iter(outcome.assert_success().ranks[0].output.lines());
        assert!(lines[0].starts_with("32 a:1 ") && lines == [lines[0]; 2], "{launcher}: {outcome}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_job_may_go_on_without_its_rank_0() {
    let arguments = ["--launcher", "ssh", "--keep-going", &example("recover"), "0"];
    let outcome = icclrun(&Hosts::new(2), 2, "common_dir: /srv", &arguments);
    outcome
        .assert_success()
        .assert_printed(0, "killed by SIGKILL")
        .assert_printed(0, "rank 2 of 3: loss");
}

#[test]
#[ignore = "needs root"]
fn a_node_that_cannot_be_reached_is_named() {
    let hosts = Hosts::new(2);
    fs::remove_file(hosts.directory().join("holders").join(&hosts[1].name)).unwrap();
    let outcome = icclrun(&hosts, 1, "common_dir: /srv", &["--launcher", "ssh", "true"]);
    outcome
        .assert_success_but(&[0])
        .assert_printed(0, &format!("node {}: cannot start", hosts[1].name));
}

#[test]
#[ignore = "needs root and Python"]
fn the_script_runs_examples_and_tells_which_failed() {
    let (hosts, script) = (Hosts::new(2), format!("{REPOSITORY}/scripts/run_examples.py"));
    let run_examples = |names: &[&str]| {
        let mut command = on_cluster(&hosts, &script, 2, "common_dir: /srv");
        command.args(["--launcher", "ssh", "--programs"]).arg(Path::new(ICCLRUN).parent().unwrap());
        command.arg("--logs").arg(hosts.directory()).args(names);
        run([command])
    };
    run_examples(&[]).assert_success().assert_printed(0, "0 failed").assert_printed(0, "train.log");
    let outcome = run_examples(&["reduce", "nonesuch"]);
    outcome.assert_success_but(&[0]).assert_printed(0, "1 passed, 1 failed");
    assert!(fs::read_to_string(hosts.directory().join("reduce.log")).unwrap().contains("of 4"));
}

mod full {
    use iccl_standins::{Counters, Standin, Vendor};

    use super::*;

    /// The nodes have no network. Linking every example with LTO would take most of an hour.
    const BUILD_ENV: &str = "CARGO_NET_OFFLINE: true, CARGO_PROFILE_RELEASE_LTO: false, \
                             CARGO_PROFILE_RELEASE_OPT_LEVEL: 0";

    #[test]
    #[ignore = "needs root, Open MPI and a release build"]
    fn hosts_that_are_built_for_one_vendor_each_run_every_example() {
        let hosts = Hosts::new(2);
        let (directory, path) = (hosts.directory(), env::var("PATH").unwrap());
        let node = |host: usize, vendor: Vendor, flags: &str| {
            let standin = Standin::new(vendor).counters(directory.join("counters"));
            let variables =
                standin.env().into_iter().map(|(name, value)| format!("{name}: {value:?}"));
            format!(
                "  - {{ip: {}, type: {}, cmake_flags: -DWITH_OMPI=ON {flags}, backend_env: {{{}}}}}\n",
                hosts[host].name,
                vendor.name(),
                Vec::from_iter(variables).join(", ")
            )
        };
        let keys = format!(
            "common_dir: {REPOSITORY:?}\ninstall_dir: {directory:?}\n\
             backend_env: {{PATH: {path:?}, {BUILD_ENV}, INFINICCL_LOG: info}}\nnodes:\n{}{}",
            node(0, Vendor::Nvidia, "-DWITH_NCCL=ON"),
            node(1, Vendor::Metax, "-DWITH_MCCL=ON")
        );
        let mut command =
            on_cluster(&hosts, &format!("{REPOSITORY}/scripts/run_examples.py"), 8, "");
        fs::write(directory.join("cluster.yaml"), keys).unwrap();
        command.envs(BUILD_ENV.split(", ").filter_map(|variable| variable.split_once(": ")));
        command.args(["--build", "--logs"]).arg(directory);
        let outcome =
            iccl_tests::Running::start([command], std::time::Duration::from_secs(2400)).wait();
        outcome.assert_success().assert_printed(0, " 0 failed");
        println!("{outcome}");

        let log = fs::read_to_string(directory.join("all_reduce.log")).unwrap();
        assert!(log.contains("on nvidia:7") && log.contains("on metax:7"), "{log}");

        // A call out of place and one in place, of 16 MiB each.
        let before = Vec::from_iter(hosts.iter().map(|host| host.traffic()));
        let mut bench = hosts[0].command(ICCLRUN);
        bench.envs(Mpi::Open.environment(&hosts)).env("INFINICCL_REMOTE_SHELL", hosts.ssh());
        bench.arg("--config").arg(directory.join("cluster.yaml"));
        bench.args("iccl-bench all_reduce -b 16M -e 16M -n 1 -w 0 -c 0".split(' '));
        let outcome = run([bench]);
        outcome.assert_success().assert_printed(0, "transport=Mpi");
        outcome.assert_printed(0, "islands of nvidia ranks 0-7 and metax ranks 8-15");
        for (host, before) in hosts.iter().zip(before) {
            host.traffic().since(before).assert_sent_once(32 << 20);
        }
        let counters = Counters::read(directory.join("counters"));
        for (vendor, other) in [(Vendor::Nvidia, "metax"), (Vendor::Metax, "cuda")] {
            assert!(counters.iter().any(|it| it.vendor == vendor && it.reduce_scatter.calls > 0));
            let mut info =
                Command::new(directory.join(format!("install/{}/bin/icclrun", vendor.name())));
            let info = crate::harness::run(info.arg("--info")).stdout;
            assert!(
                !info.lines().find(|line| line.starts_with("features")).unwrap().contains(other)
            );
        }
    }

    #[test]
    #[ignore = "needs root, Open MPI and a release build"]
    fn a_cmake_project_is_built_on_the_nodes_and_run() {
        let hosts = Hosts::new(2);
        let project = hosts.directory().join("my project");
        fs::create_dir(&project).unwrap();
        for file in ["CMakeLists.txt", "all_reduce.c"] {
            fs::copy(format!("{REPOSITORY}/examples/c/{file}"), project.join(file)).unwrap();
        }
        // The nodes' login shells may not know where Cargo is.
        let path = env::var("PATH").unwrap();
        let keys = format!(
            "common_dir: {project:?}\ncmake_flags: -DWITH_OMPI=ON\n\
             backend_env: {{PATH: {path:?}, {BUILD_ENV}, INFINICCL_LOG: info}}"
        );
        let mut command = on_cluster(&hosts, ICCLRUN, 2, &keys);
        command.args(["--build", "all_reduce"]);
        let outcome =
            iccl_tests::Running::start([command], std::time::Duration::from_secs(900)).wait();
        outcome
            .assert_success()
            .assert_printed(0, "rank 3 of 4")
            .assert_printed(0, "transport=Mpi");
    }
}
