//! The supervisor's connections to its agents.

use std::ffi::OsString;
use std::io;
use std::iter;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use iccl_core::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::PASSED_ON;
use crate::agent;
use crate::cluster::env::Variable;
use crate::sys::{self, Prelude};
use crate::wire::{Assignment, Channel, Order, Placement, Report};

/// Consecutive ranks that run the same command on the same host.
pub(crate) struct Part {
    /// `None` in a job that has no cluster file.
    pub(crate) node: Option<Node>,
    pub(crate) placement: Placement,
    pub(crate) command: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
}

/// A node of a cluster.
pub(crate) struct Node {
    pub(crate) name: String,
    /// The command that starts an agent there, unless the node is this host.
    pub(crate) agent: Option<Vec<OsString>>,
    /// What the ranks' command will add to their variables, as a cluster file writes it.
    pub(crate) backend_env: Vec<Variable>,
}

impl Part {
    pub(super) fn remote_agent(&self) -> Option<&[OsString]> {
        self.node.as_ref()?.agent.as_deref()
    }
}

pub(super) struct Host {
    pub(super) name: Option<String>,
    pub(super) ranks: Range<usize>,
    /// `None` once the agent has finished or is given up.
    pub(super) channel: Option<Channel<Report, Order>>,
    /// Kept until the agent has greeted us.
    pub(super) assignment: Option<Assignment>,
    pub(super) ready: bool,
    /// Whether its ranks and all that they started have ended.
    pub(super) idle: bool,
    /// The keeper, or the remote shell.
    process: Pid,
}

impl Host {
    /// A lost connection shows when it is next read, so errors are ignored here.
    pub(super) fn send(&mut self, order: &Order) {
        if let Some(channel) = &mut self.channel {
            let _ = channel.send(order);
        }
    }

    /// Reads once, and returns the reports that this completes.
    pub(super) fn reports(&mut self) -> io::Result<Vec<Report>> {
        let Some(channel) = &mut self.channel else { return Ok(Vec::new()) };
        channel.fill()?;
        if let Some(assignment) = self.assignment.take_if(|_| channel.greeted()) {
            channel.send(&Order::Prepare(assignment))?;
        }
        iter::from_fn(|| channel.next().transpose()).collect()
    }
}

/// Starts an agent for each part. `program` starts this one again.
pub(super) fn connect(parts: &[Part], program: &Path) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    for part in parts {
        let (orders, order_writer) = io::pipe().context("make a pipe")?;
        let (report_reader, reports) = io::pipe().context("make a pipe")?;
        let channel = Channel::to_agent(report_reader.into(), order_writer.into());
        let process = if let Some([shell, args @ ..]) = part.remote_agent() {
            let mut command = Command::new(shell);
            command.args(args).stdin(orders).stdout(reports);
            // A scheduler signals every process of a job, and the node's ranks would end with `ssh`.
            Prelude { blocked: &PASSED_ON, ..Prelude::default() }.attach(&mut command);
            let action = format!("run the remote shell {shell:?}");
            Pid::from_child(&command.spawn().context(action)?)
        } else if let Some(keeper) = sys::fork().context("start an agent")? {
            keeper
        } else {
            // Agents notice the supervisor's death only if nobody else holds its ends open.
            drop((hosts, channel));
            let _ = agent::serve(orders.into(), reports.into(), program);
            sys::exit()
        };
        let name = part.node.as_ref().map(|node| node.name.clone());
        let ranks = part.placement.ranks.clone();
        hosts.push(Host {
            name,
            ranks,
            channel: Some(channel),
            assignment: None,
            ready: false,
            idle: false,
            process,
        });
    }
    Ok(hosts)
}

/// Closes the connections, which ends any rank that is left, and collects the processes.
pub(super) fn disconnect(hosts: Vec<Host>) {
    let processes: Vec<_> = hosts.into_iter().map(|host| host.process).collect();
    let deadline = Instant::now() + Duration::from_secs(1);
    for pid in processes {
        while let Ok(None) = process::waitpid(Some(pid), WaitOptions::NOHANG) {
            if Instant::now() >= deadline {
                let _ = process::kill_process_group(pid, Signal::KILL);
                break;
            }
            thread::sleep(Duration::from_micros(200));
        }
    }
}
