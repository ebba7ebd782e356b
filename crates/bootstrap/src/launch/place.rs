//! What each family of launchers leaves in the environment.
//!
//! Launchers nest and variables are inherited, so all values come from one family: the first of
//! [`read`]'s that is there.

use std::net::IpAddr;

use iccl_core::settings::Env;
use iccl_core::{Error, Fault, MAX_RANKS, Result};

use super::slurm;
use crate::store::Store;
use crate::{Key, Socket};

/// Under plain `srun`, rank 0 takes the first of this many ports that is free. They follow from the
/// job's number, and lie below the range that the kernel hands out.
const SLURM_PORTS: (usize, std::ops::Range<u16>) = (4, 20000..32000);

pub(super) struct Place {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    /// Tells this job from others.
    pub job: String,
    pub way: Way,
    pub is_ours: bool,
    /// Whether an MPI library could find the other ranks.
    pub serves_mpi: bool,
}

/// How the ranks find each other without MPI.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Way {
    Host,
    Port { host: String, ports: Vec<u16>, descriptor: Option<i32> },
    Store(Store),
}

pub(super) fn read(env: &Env<'_>) -> Result<Option<Place>> {
    // A wrapper script may have copied these two from its launcher's.
    let is_plain = env.get("MASTER_ADDR").is_some() || env.get("INFINICCL_RENDEZVOUS").is_some();
    let early_plain = if is_plain { plain } else { |_: &Env<'_>| Ok(None) };
    for family in [ours, early_plain, open_mpi, hydra, slurm, plain] {
        if let Some(mut place) = family(env)? {
            place.way = rendezvous(env)?.unwrap_or(place.way);
            return Ok(Some(place));
        }
    }
    Ok(None)
}

impl Place {
    pub(super) fn alone() -> Self {
        Self {
            launcher: "",
            rank: 0,
            size: 1,
            local_rank: Some(0),
            job: String::new(),
            way: Way::Host,
            is_ours: false,
            serves_mpi: false,
        }
    }

    /// Reads a rank, a size and a local rank. `None` if there is no rank.
    fn read(env: &Env<'_>, launcher: &'static str, names: [&str; 3]) -> Result<Option<Self>> {
        let [rank_name, size_name, local_name] = names;
        if env.get(rank_name).is_none() {
            return Ok(None);
        }
        let size = number(env, size_name, 1..MAX_RANKS + 1)?;
        let size = size.ok_or_else(|| lacks(rank_name, size_name))?;
        let rank = number(env, rank_name, 0..size)?.unwrap_or_default();
        let local_rank = number(env, local_name, 0..MAX_RANKS)?;
        Ok(Some(Self { launcher, rank, size, local_rank, ..Self::alone() }))
    }

    /// Whether the variable `local_size` puts all ranks on this host, if it is set.
    fn is_on_one_host(&self, env: &Env<'_>, local_size: &str) -> Result<Option<bool>> {
        let local_size = number(env, local_size, 1..MAX_RANKS + 1)?;
        Ok(local_size.map(|local| local >= self.size).or((self.size == 1).then_some(true)))
    }
}

fn ours(env: &Env<'_>) -> Result<Option<Place>> {
    let names = ["INFINICCL_RANK", "INFINICCL_WORLD_SIZE", "INFINICCL_LOCAL_RANK"];
    let Some(place) = Place::read(env, "icclrun", names)? else {
        return env.get(names[1]).map_or(Ok(None), |_| Err(lacks(names[1], names[0])));
    };
    let job =
        env.get("INFINICCL_JOB").or_else(|| env.get("INFINICCL_RENDEZVOUS").and(Some("".into())));
    let job = job.ok_or_else(|| lacks(names[0], "INFINICCL_JOB"))?;
    Ok(Some(Place { job, is_ours: true, ..place }))
}

/// `torchrun`, and whatever sets the same variables.
fn plain(env: &Env<'_>) -> Result<Option<Place>> {
    // `RANK` alone could be anybody's.
    if env.get("WORLD_SIZE").is_none() {
        return Ok(None);
    }
    let is_torchrun = env.get("TORCHELASTIC_RUN_ID").is_some();
    let launcher = if is_torchrun { "torchrun" } else { "RANK and WORLD_SIZE" };
    let Some(place) = Place::read(env, launcher, ["RANK", "WORLD_SIZE", "LOCAL_RANK"])? else {
        return Ok(None);
    };
    let job = all_of(env, &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"]);
    if place.size == 1 || rendezvous(env)?.is_some() {
        return Ok(Some(Place { job, ..place }));
    }
    let (host, port) = master(env)?.ok_or_else(|| lacks("RANK", "MASTER_ADDR"))?;
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let way = if place.is_on_one_host(env, "LOCAL_WORLD_SIZE")?.unwrap_or(is_loopback) {
        Way::Host
    } else if env.switch("TORCHELASTIC_USE_AGENT_STORE")? == Some(true) {
        Way::Store(Store::Torch { host, port, prefix: format!("/infiniccl/{job}") })
    } else {
        Way::Port { host, ports: vec![port], descriptor: None }
    };
    Ok(Some(Place { job, way, ..place }))
}

fn open_mpi(env: &Env<'_>) -> Result<Option<Place>> {
    let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"];
    let Some(place) = Place::read(env, "Open MPI's mpirun", names)? else { return Ok(None) };
    // In version 4 the name of a job has only 16 random bits, but the second variable has 128.
    let job = all_of(env, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
    let is_local = place.is_on_one_host(env, "OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(true);
    let way = if is_local { Way::Host } else { Way::Store(Store::Pmix) };
    Ok(Some(Place { job, way, serves_mpi: true, ..place }))
}

fn hydra(env: &Env<'_>) -> Result<Option<Place>> {
    if env.get("PMI_PORT").is_some() && env.get("PMI_ID").is_some() {
        let problem = "Hydra does not tell a process its rank under -pmi-port; leave that flag out";
        return Err(Fault::Unsupported(problem.into()).into());
    }
    // `srun` sets `PMI_RANK` too, but only Hydra sets this.
    if env.get("MPI_LOCALNRANKS").is_none() && env.get("SLURM_STEP_ID").is_some() {
        return Ok(None);
    }
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"];
    let Some(place) = Place::read(env, "Hydra's mpirun", names)? else { return Ok(None) };
    let descriptor = descriptor(env, "PMI_FD")?.ok_or_else(|| lacks("PMI_RANK", "PMI_FD"))?;
    // No variable names the job, but all ranks of a host have one process at the other end.
    let proxy = Socket::inherited(descriptor).ok().and_then(|socket| socket.peer());
    let proxy = proxy.map(|proxy| proxy.pid).filter(|&pid| pid > 0);
    let is_local = proxy.is_some() && place.is_on_one_host(env, "MPI_LOCALNRANKS")? == Some(true);
    let way = if is_local { Way::Host } else { Way::Store(Store::Pmi { descriptor }) };
    Ok(Some(Place { job: format!("hydra {proxy:?}"), way, serves_mpi: true, ..place }))
}

fn slurm(env: &Env<'_>) -> Result<Option<Place>> {
    // A batch script has a rank too, but no step.
    if env.get("SLURM_STEP_ID").is_none() {
        return Ok(None);
    }
    let has_step_size = env.get("SLURM_STEP_NUM_TASKS").is_some();
    let size_name = if has_step_size { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
    let Some(place) = Place::read(env, "srun", ["SLURM_PROCID", size_name, "SLURM_LOCALID"])?
    else {
        return Ok(None);
    };
    let names = ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
    let job = all_of(env, &names);
    let pmi = descriptor(env, "PMI_FD")?.map(|descriptor| Store::Pmi { descriptor });
    let store = pmi.or_else(|| env.get("PMIX_NAMESPACE").and(Some(Store::Pmix)));
    let serves_mpi = store.is_some();
    let way = if place.size == 1 || env.get("SLURM_STEP_NUM_NODES").as_deref() == Some("1") {
        Way::Host
    } else if let Some(store) = store {
        Way::Store(store)
    } else {
        let host = env.parse("SLURM_STEP_NODELIST", "a list of hosts", slurm::first_host)?;
        let host = host.ok_or_else(|| lacks("SLURM_STEP_ID", "SLURM_STEP_NODELIST"))?;
        let ((count, range), digest) = (SLURM_PORTS, Key::from_secret(&job).0);
        let port = |word: u16| range.start + word % (range.end - range.start);
        let ports = bytemuck::cast::<_, [u16; 16]>(digest).into_iter().take(count).map(port);
        Way::Port { host, ports: ports.collect(), descriptor: None }
    };
    Ok(Some(Place { job, way, serves_mpi, ..place }))
}

/// `INFINICCL_RENDEZVOUS`, which replaces the launcher's way.
fn rendezvous(env: &Env<'_>) -> Result<Option<Way>> {
    let descriptor = descriptor(env, "INFINICCL_RENDEZVOUS_FD")?;
    env.parse("INFINICCL_RENDEZVOUS", "rank 0's host and a port, as in node1:29500", |text| {
        let (host, port) = text.rsplit_once(':')?;
        let host = Some(unbracket(host)).filter(|host| !host.is_empty())?;
        Some(Way::Port { host, ports: vec![parse_port(port)?], descriptor })
    })
}

fn master(env: &Env<'_>) -> Result<Option<(String, u16)>> {
    let Some(host) = env.get("MASTER_ADDR") else { return Ok(None) };
    let port = env.parse("MASTER_PORT", "a port from 1 to 65535", parse_port)?;
    Ok(Some((unbracket(&host), port.ok_or_else(|| lacks("MASTER_ADDR", "MASTER_PORT"))?)))
}

fn unbracket(host: &str) -> String {
    host.trim_matches(['[', ']']).into()
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port > 0)
}

fn descriptor(env: &Env<'_>, name: &str) -> Result<Option<i32>> {
    Ok(number(env, name, 0..i32::MAX as usize)?.map(|number| number as i32))
}

fn number(env: &Env<'_>, name: &str, range: std::ops::Range<usize>) -> Result<Option<usize>> {
    let accepts = format!("a whole number from {} to {}", range.start, range.end - 1);
    env.parse(name, &accepts, |text| text.parse().ok().filter(|number| range.contains(number)))
}

fn all_of(env: &Env<'_>, names: &[&str]) -> String {
    Vec::from_iter(names.iter().map(|name| env.get(name).unwrap_or_default())).join("/")
}

fn lacks(present: &str, missing: &str) -> Error {
    Fault::Usage(format!("{present} is set, but {missing}, which goes with it, is not")).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(variables: &str) -> Result<Option<Place>> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        read(&Env::of(&pairs))
    }

    const SLURM: &str = "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_NODELIST=n[3-4]";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";
    const PLAIN: &str = "RANK=3 WORLD_SIZE=4 MASTER_PORT=7";

    #[test]
    fn the_innermost_launcher_gives_every_value() {
        let ours = "INFINICCL_RANK=4 INFINICCL_WORLD_SIZE=5 INFINICCL_JOB=a";
        for (variables, rank) in [
            (SLURM.to_owned(), 1),
            (format!("{SLURM} {OPEN_MPI}"), 2),
            (format!("{SLURM} {OPEN_MPI} {PLAIN}"), 2),
            (format!("{SLURM} {OPEN_MPI} {PLAIN} MASTER_ADDR=a"), 3),
            (format!("{SLURM} {OPEN_MPI} {PLAIN} MASTER_ADDR=a {ours}"), 4),
        ] {
            let place = place(&variables).unwrap().unwrap();
            assert_eq!((place.rank, place.size), (rank, rank + 1), "{variables}");
        }
    }

    #[test]
    fn a_batch_script_or_a_stray_variable_is_no_job() {
        for variables in ["", "SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=captain", "WORLD_SIZE=2"] {
            assert!(place(variables).unwrap().is_none(), "{variables}");
        }
    }

    #[test]
    fn only_a_job_that_may_span_hosts_opens_a_port() {
        let way = |more: &str| place(&format!("{PLAIN} {more}")).unwrap().unwrap().way;
        let port =
            |host: &str, port| Way::Port { host: host.into(), ports: vec![port], descriptor: None };
        assert_eq!(way("MASTER_ADDR=127.0.0.1"), Way::Host);
        assert_eq!(way("MASTER_ADDR=a LOCAL_WORLD_SIZE=4"), Way::Host);
        assert_eq!(way("MASTER_ADDR=a"), port("a", 7));
        assert_eq!(way("MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2"), port("localhost", 7));
        assert_eq!(way("INFINICCL_RENDEZVOUS=[fd00::1]:9"), port("fd00::1", 9));
    }

    #[test]
    fn a_malformed_or_missing_variable_is_named() {
        for (variables, name) in [
            ("RANK=4 WORLD_SIZE=4", "RANK=\"4\""),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE"),
            ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT"),
            ("RANK=0 WORLD_SIZE=2 INFINICCL_RENDEZVOUS=a", "INFINICCL_RENDEZVOUS"),
            ("INFINICCL_WORLD_SIZE=2", "INFINICCL_RANK"),
            ("INFINICCL_RANK=0 INFINICCL_WORLD_SIZE=2", "INFINICCL_JOB"),
        ] {
            let error = place(variables).err().unwrap().to_string();
            assert!(error.contains(name), "{variables}: {error}");
        }
    }
}
