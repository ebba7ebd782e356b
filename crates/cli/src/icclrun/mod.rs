//! `icclrun`: starts the ranks of a job.

#![allow(clippy::print_stderr, reason = "this is a program")]

mod arguments;
mod exports;
mod host_list;
mod info;
mod status;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use iccl_core::{Context, ErrorDetail, Result};

pub(crate) use self::arguments::Arguments;
use self::host_list::HostList;
use crate::agent::{LIST_DEVICES_FLAG, list_devices, serve_as_agent};
use crate::cluster::Cluster;
use crate::job::{Job, Options};
use crate::plan::{ClusterJob, Plan};
use crate::{drop_in, replace_backends};

fn run(words: &[OsString]) -> Result<u8> {
    let arguments = Arguments::read(words);
    let defaults = Options::new(words);
    let icclrun = defaults.program.clone();
    if arguments.info {
        return print(info::report());
    }
    if let Some(pid) = arguments.status {
        return print(status::report(pid, arguments.json)?);
    }
    comm::init_logging_or(comm::ByDefault::Warnings)?;
    if arguments.nccl_path {
        return print([drop_in::drop_in_path()?.as_os_str().as_bytes(), b"\n"].concat());
    }
    if arguments.agent {
        return serve_as_agent(&icclrun).map(|()| 0);
    }
    let options = Options {
        pin: !arguments.no_pin,
        label: arguments.label,
        keep_going: arguments.keep_going,
        max_restarts: arguments.max_restarts,
        grace: arguments.grace.unwrap_or(defaults.grace),
        log_dir: arguments.log_dir.clone(),
        nccl: arguments.nccl,
        ..defaults
    };
    let exports = exports::read(&arguments.exports)?;
    if let Some(warning) = replace_backends::warning(&exports) {
        eprintln!("icclrun: warning: {warning}");
    }
    let env = Vec::from_iter(exports.iter().map(|(name, value)| (name.into(), value.clone())));
    let plan = if arguments.has_host_list() {
        let list = match &arguments.hostfile {
            Some(path) => HostList::of_file(path)?,
            None => HostList::of_flags(&arguments.host)?,
        };
        let (hosts, spares) =
            (list.place(arguments.ranks)?, HostList::spares(&arguments.spare_hosts)?);
        Plan::on_hosts(icclrun, &hosts, &spares, &arguments.command, &env, options)?
    } else if let Some(ranks) = arguments.ranks {
        return Job { ranks, command: arguments.command, env, options }.run();
    } else {
        plan_on_cluster(icclrun, &arguments, &exports, options)?
    };
    execute(plan, arguments.dry_run)
}

fn plan_on_cluster(
    icclrun: PathBuf,
    arguments: &Arguments,
    exports: &[(String, OsString)],
    options: Options,
) -> Result<Plan> {
    let mut cluster = Cluster::read(arguments.config())?;
    for (name, value) in exports {
        let not_text = || ErrorDetail::Usage(format!("-x {name}: its value is not UTF-8 text"));
        cluster.set_variable(name, value.to_str().ok_or_else(not_text)?);
    }
    let command = arguments.command.iter().cloned().map(OsString::into_string);
    let command = command.collect::<Result<_, _>>();
    let command =
        command.map_err(|word| ErrorDetail::Usage(format!("{word:?} is not UTF-8 text")))?;
    let launcher = arguments.launcher();
    let build = arguments.build;
    let spares = HostList::spares(&arguments.spare_hosts)?;
    ClusterJob { icclrun, cluster, spares, launcher, build, command, options }.plan()
}

fn execute(plan: Plan, dry_run: bool) -> Result<u8> {
    for note in &plan.notes {
        eprintln!("icclrun: {note}");
    }
    if dry_run {
        return print(plan.to_string());
    }
    for build in &plan.builds {
        eprintln!("icclrun: building on {}", build.node);
        build.run()?;
    }
    plan.launch()
}

fn print(text: impl AsRef<[u8]>) -> Result<u8> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("print"),
        _ => Ok(0),
    }
}

/// Runs `icclrun` as this process's program, and returns its exit status. `words` are a
/// [`command_line`](crate::command_line).
pub(crate) fn icclrun(words: &[OsString]) -> u8 {
    if matches!(words, [_, flag] if flag == LIST_DEVICES_FLAG) {
        return list_devices();
    }
    run(words).unwrap_or_else(|error| {
        eprintln!("icclrun: {error}");
        1
    })
}
