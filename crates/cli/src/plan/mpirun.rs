//! The launchers `ompi` and `mpich`: one `mpirun` command, with no file to share between nodes.

use std::env;

use iccl_core::{ErrorDetail, Result};

use super::env::{EnvScripts, secret};
use super::remote::{NodeLocation, RemoteShell};
use super::shell::Invocation;
use super::{ClusterJob, Launcher, forwarding, rank};
use crate::variables::{self, JOB_SECRET, SECRET};

/// Flags that apply to one program of an `mpirun` command, and so are repeated for each.
const PER_PROGRAM: [&str; 6] = ["x", "env", "envlist", "wd", "wdir", "path"];

/// If a rank exits before its program has started, Hydra lets the others wait for it. Only death by
/// a signal ends the job.
const END_HYDRAS_JOB: &str = "trap 'kill $$' EXIT";

pub(super) fn plan(
    job: &ClusterJob,
    locations: &[NodeLocation<'_>],
    remote: &RemoteShell,
    program: &str,
    args: &[String],
    notes: &mut Vec<String>,
) -> Result<Invocation> {
    if let Some(NodeLocation { address, .. }) =
        locations.iter().find(|location| location.address.contains(':'))
    {
        let advice = "give the node a name, or pass --launcher ssh";
        return Err(ErrorDetail::Usage(format!(
            "mpirun cannot read {address} as a host; {advice}"
        ))
        .into());
    }
    let open_mpi = job.launcher == Launcher::Ompi;
    let scripts = EnvScripts::new(job, locations.iter().map(|location| location.node));
    let mut private_env = Vec::from_iter(forwarding::for_mpirun(&job.cluster));
    let mut words =
        vec![find_mpirun(&private_env, if open_mpi { "mpirun.openmpi" } else { "mpirun.mpich" })];
    words.extend(if open_mpi { open_mpi_flags(job) } else { hydra_flags(job, locations) });

    let mut arguments = job.cluster.backend_args.clone();
    let mut repeated = Vec::new();
    if open_mpi {
        forwarding::for_open_mpi(&mut arguments);
    } else {
        words.extend(forwarding::for_hydra(&job.cluster, &scripts, &private_env, &mut arguments));
    }
    for option in &arguments {
        match option[0].trim_start_matches('-') {
            name if name == option[0] => {
                notes.push(format!(
                    "`backend_args`: leaving out `{name}`, since flags start with `-`"
                ));
            }
            name if PER_PROGRAM.contains(&name) => repeated.extend_from_slice(option),
            _ => words.extend_from_slice(option),
        }
    }
    if open_mpi {
        let settings = variables::settings(job.options.nccl).into_iter().map(|(name, _)| name);
        let names = settings.chain(secret(&job.cluster)?.map(|_| SECRET.into()));
        let names = names.chain([JOB_SECRET.into()]);
        repeated.extend(names.flat_map(|name| ["-x".into(), name]));
    }

    let mut commands = Vec::new();
    for (index, location) in locations.iter().enumerate() {
        let mut prologue = scripts.load(index);
        if !open_mpi {
            prologue.insert(0, END_HYDRAS_JOB.into());
        }
        commands.push((index, rank::command(job, location.node, prologue, program, args)));
    }
    for run in commands.chunk_by(|a, b| a.1 == b.1) {
        let (first, command) = &run[0];
        let alike = &locations[*first..][..run.len()];
        if *first > 0 {
            words.push(":".into());
        }
        let ranks: usize = alike.iter().map(|location| location.node.slots).sum();
        words.extend(["-n".into(), ranks.to_string()]);
        if open_mpi {
            words.extend(["--host".into(), host_list(alike)]);
            if let Some(name) = scripts.name(*first) {
                words.extend(["-x".into(), name.into()]);
            }
        }
        words.extend_from_slice(&repeated);
        words.extend_from_slice(command);
    }
    private_env.extend(scripts.variables);
    // PyTorch's process groups need this, since they do not bootstrap through MPI.
    private_env.push((JOB_SECRET.into(), variables::random_token()?));
    Ok(Invocation { env: remote_shell(job, remote), private_env, words })
}

fn host_list(locations: &[NodeLocation<'_>]) -> String {
    let hosts =
        locations.iter().map(|location| format!("{}:{}", location.address, location.node.slots));
    hosts.collect::<Vec<_>>().join(",")
}

fn open_mpi_flags(job: &ClusterJob) -> Vec<String> {
    let flags = [
        (rustix::process::geteuid().is_root(), "--allow-run-as-root"),
        (job.options.label, "--tag-output"),
        (!job.options.pin, "--bind-to none"),
    ];
    let wanted = flags.into_iter().filter(|&(wanted, _)| wanted);
    wanted.flat_map(|(_, flag)| flag.split(' ').map(String::from)).collect()
}

fn hydra_flags(job: &ClusterJob, locations: &[NodeLocation<'_>]) -> Vec<String> {
    let mut flags = vec!["-hosts".into(), host_list(locations)];
    if job.options.label {
        flags.push("-prepend-rank".into());
    }
    flags
}

/// The variables that make `mpirun` use the user's remote shell.
fn remote_shell(job: &ClusterJob, remote: &RemoteShell) -> Vec<(String, String)> {
    let mut env = Vec::new();
    let mut set = |name: &str, value: String| env.push((name.to_owned(), value));
    match (remote.chosen.as_deref(), job.launcher) {
        (Some(words), Launcher::Ompi) => {
            set("OMPI_MCA_plm_rsh_agent", words.join(" "));
            set("PRTE_MCA_plm_ssh_agent", words.join(" "));
        }
        (Some([program, options @ ..]), _) => {
            set("HYDRA_LAUNCHER", "rsh".into());
            set("HYDRA_LAUNCHER_EXEC", program.clone());
            if !options.is_empty() {
                set("HYDRA_LAUNCHER_EXTRA_ARGS", options.join(" "));
            }
        }
        _ => {}
    }
    env
}

/// Chooses the `mpirun` to run. Debian installs MPIs side by side, each with an `mpirun` under its
/// own `name`. Another MPI that comes earlier in `PATH` still wins.
fn find_mpirun(env: &[(String, String)], name: &str) -> String {
    let given = env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.into());
    let path = given.or(env::var_os("PATH")).unwrap_or_default();
    let first = env::split_paths(&path)
        .find_map(|dir| [name, "mpirun"].into_iter().find(|name| dir.join(name).is_file()));
    first.unwrap_or("mpirun").into()
}
