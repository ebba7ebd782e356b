//! A program and a cluster file of the kind that InfiniCCL's users have, on two hosts.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use iccl_standins::{Standin, Vendor};
use iccl_tests::Hosts;
use iccl_tests::launchers::{Mpi, run};

use crate::prefix::{PREFIX, source, succeed};

#[test]
#[ignore = "needs root, a C++ compiler, Open MPI and MPICH"]
fn infiniccls_kind_of_program_and_file_run_on_several_gpus_of_two_hosts() {
    let (hosts, driver) = (Hosts::new(2), Standin::new(Vendor::Nvidia).directory());
    let (project, sdk) = (hosts.directory(), driver.parent().unwrap());
    // With no run path, the program finds both libraries only through the cluster file.
    for kind in ["nvidia", "a100"] {
        let examples = project.join(format!("build/{kind}/examples/mpi"));
        fs::create_dir_all(&examples).unwrap();
        let mut compile = Command::new("c++");
        compile.arg(source("cluster.cc")).arg("-o").arg(examples.join("every_operation"));
        compile.arg("-I").arg(PREFIX.join("include")).arg("-L").arg(PREFIX.join("lib"));
        succeed(compile.arg("-L").arg(&driver).args(["-linfiniccl", "-l:libcuda.so.1"]));
        fs::create_dir_all(project.join("install")).unwrap();
        symlink(&*PREFIX, project.join("install").join(kind)).unwrap();
    }
    let text = format!(
        r#"
name: "lab"
common_dir: {project:?}
cmake_flags: "-DAUTO_DETECT_BACKENDS=ON"
backend_env:
  LD_LIBRARY_PATH: "${{CUDA_HOME}}/lib:$LD_LIBRARY_PATH"
  INFINICCL_TIMEOUT: 60
nodes:
  - ip: "localhost"
    type: "nvidia"
    slots: 3
    backend_env:
      CUDA_HOME: {sdk:?}
  - ip: "{}"
    type: "a100"
    slots: 2
    comment: "borrowed"
    backend_env:
      CUDA_HOME: {sdk:?}
"#,
        hosts[1].address
    );
    fs::write(project.join("cluster.yaml"), text).unwrap();

    for launcher in ["ompi", "mpich", "ssh"] {
        let mut job = hosts[0].command(PREFIX.join("bin/icclrun"));
        job.envs([Mpi::Open, Mpi::Mpich].into_iter().flat_map(|mpi| mpi.environment(&hosts)));
        job.env("INFINICCL_REMOTE_SHELL", hosts.ssh()).env_remove("LD_LIBRARY_PATH");
        job.arg("--config").arg(project.join("cluster.yaml"));
        job.args(["--launcher", launcher, "mpi/every_operation"]);
        let outcome = run([job]);
        for (rank, device) in [0, 1, 2, 0, 1].into_iter().enumerate() {
            let passed = format!("rank {rank} of 5 passed on device {device}");
            outcome.assert_success().assert_printed(0, &passed);
        }
    }
}
