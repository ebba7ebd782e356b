//! Runs the real launchers on the hosts of a rig.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use crate::command::default_limit;
use crate::{Hosts, Outcome, Running};

/// An MPI as Debian installs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Open MPI, with its own `mpirun`.
    Open,
    /// MPICH, with Hydra.
    Mpich,
}

impl Mpi {
    /// The `mpirun` that starts `slots[h]` ranks on host `h`. Add the program.
    pub fn mpirun(self, hosts: &Hosts, slots: &[usize]) -> Command {
        let list = hosts.iter().zip(slots).map(|(host, slots)| format!("{}:{slots}", host.name));
        let (list, size) =
            (Vec::from_iter(list).join(","), slots.iter().sum::<usize>().to_string());
        let mut command = hosts[0].command(format!("mpirun.{}", self.suffix()));
        match self {
            Self::Open => {
                command.args(["--allow-run-as-root", "--bind-to", "none", "--host", &list])
            }
            Self::Mpich => command.args(["-hosts", &list]),
        };
        command.args(["-n", &size]).envs(self.environment(hosts));
        command
    }

    /// The suffix of `mpirun.` and `mpicc.` for this MPI.
    pub fn suffix(self) -> &'static str {
        if self == Self::Open { "openmpi" } else { "mpich" }
    }

    /// Returns the variables that let `mpirun` reach the rig's hosts, and make MPI treat them as
    /// separate nodes.
    pub fn environment(self, hosts: &Hosts) -> Vec<(&'static str, OsString)> {
        match self {
            Self::Open => vec![
                ("OMPI_MCA_plm_rsh_agent", hosts.ssh().into()),
                ("OMPI_MCA_plm_rsh_no_tree_spawn", "1".into()),
                ("OMPI_MCA_orte_tmpdir_base", "/dev/shm".into()),
                ("OMPI_MCA_pml", "ob1".into()),
                ("OMPI_MCA_btl", "self,vader,tcp".into()),
                ("OMPI_MCA_rtc", "^hwloc".into()),
            ],
            Self::Mpich => vec![
                ("HYDRA_LAUNCHER", "rsh".into()),
                ("HYDRA_LAUNCHER_EXEC", hosts.ssh().into()),
                ("UCX_TLS", "self,tcp".into()),
            ],
        }
    }
}

/// Runs `launchers` together, and waits for them.
#[track_caller]
pub fn run(launchers: impl IntoIterator<Item = Command>) -> Outcome {
    Running::start(launchers, default_limit()).wait()
}

/// The `torchrun` of host `node`, where each of the first `nodes` starts `per_node` ranks.
pub fn torchrun(hosts: &Hosts, node: usize, nodes: usize, per_node: usize) -> Command {
    let mut command = hosts[node].command("torchrun");
    command.args([
        format!("--nnodes={nodes}"),
        format!("--node-rank={node}"),
        format!("--nproc-per-node={per_node}"),
        format!("--master-addr={}", hosts[0].name),
        "--no-python".into(),
    ]);
    command
}

/// A Slurm cluster of a rig's hosts, which ends when it is dropped.
pub struct Slurm<'a> {
    hosts: &'a Hosts,
    _daemons: Running,
}

impl<'a> Slurm<'a> {
    /// Starts the controller on the first host, and a daemon on each.
    pub fn start(hosts: &'a Hosts) -> Self {
        Self::with_names(hosts, |host| hosts[host].name.clone())
    }

    /// [`Self::start`], where Slurm knows each host by the name that `name` gives its number.
    pub fn with_names(hosts: &'a Hosts, name: impl Fn(usize) -> String) -> Self {
        let directory = hosts.directory().display();
        let nodes = String::from_iter(hosts.iter().enumerate().map(|(index, host)| {
            let (name, address) = (name(index), host.address);
            format!("NodeName={name} NodeHostname={} NodeAddr={address} CPUs=8\n", host.name)
        }));
        let configuration = format!(
            "ClusterName=rig\nSlurmctldHost={}\nSlurmUser=root\n\
             AuthType=auth/none\nCredType=cred/none\n\
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nSelectType=select/linear\n\
             SlurmdParameters=config_overrides\nReturnToService=2\nTmpFS=/dev/shm\n\
             StateSaveLocation={directory}\nSlurmdSpoolDir=/dev/shm/spool\n\
             SlurmctldPidFile=/dev/shm/controller.pid\nSlurmdPidFile=/dev/shm/daemon.pid\n\
             {nodes}LaunchParameters=use_interactive_step\nSchedulerParameters=bf_interval=1\n\
             PartitionName=all Nodes=ALL Default=YES\n",
            hosts[0].name
        );
        fs::write(hosts.directory().join("slurm.conf"), configuration).expect("a file");
        // Unlike version 2, this plugin needs nothing from the machine's cgroups until they are
        // used.
        fs::write(hosts.directory().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")
            .expect("a file");
        let daemon = |(host, program)| {
            let mut command = Self::command(hosts, host, program);
            command.arg("-D");
            command
        };
        let daemons = (0..hosts.len()).map(|host| (host, "/usr/sbin/slurmd"));
        let daemons = Running::start(
            [(0, "/usr/sbin/slurmctld")].into_iter().chain(daemons).map(daemon),
            default_limit(),
        );
        let mut ready = Self::command(hosts, 0, "sh");
        ready.args(["-c", r#"until [ "$(sinfo -ho %t)" = idle ]; do sleep 0.1; done"#]);
        run([ready]).assert_success();
        Self { hosts, _daemons: daemons }
    }

    /// `srun`, to which to add flags and the program.
    pub fn srun(&self) -> Command {
        Self::command(self.hosts, 0, "srun")
    }

    /// Returns a command for any other Slurm `program`, run on the first host and configured for
    /// this cluster.
    pub fn client(&self, program: &str) -> Command {
        Self::command(self.hosts, 0, program)
    }

    fn command(hosts: &Hosts, host: usize, program: &str) -> Command {
        let mut command = hosts[host].command(program);
        command.env("SLURM_CONF", hosts.directory().join("slurm.conf"));
        command
    }
}
