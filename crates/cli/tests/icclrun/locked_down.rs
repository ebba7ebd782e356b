//! Jobs in a container that has no `/proc`, `/sys`, `/dev/shm`, writable `/tmp` or home.

use std::process::{Command, Stdio};

use rustix::process::{Signal, kill_process};

use crate::harness::{ICCLRUN, Running, eventually, is_dead, parent_of, run};

/// Prints the ids of the rank, a child, and a daemon that has left the rank's session.
const FAMILY: &str = "trap '' TERM; sleep 600 & echo $$ $! $(setsid sleep 600 >&- & echo $!)";

fn locked_down(words: &[&str]) -> Command {
    let script = r#"for d in /sys /dev/shm /proc; do mount -t tmpfs -o ro tmpfs $d; done
        mount -o bind,ro /tmp /tmp 2>&-; exec env -u HOME "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]).args(words).stdin(Stdio::null());
    command
}

#[test]
#[ignore = "needs root"]
fn the_benchmark_starts_its_ranks() {
    let bench = [env!("CARGO_BIN_EXE_iccl-bench"), "-b", "8", "-e", "8", "-n", "1"];
    assert!(!run(&mut locked_down(&bench)).lines().is_empty());
}

#[test]
#[ignore = "needs root"]
fn nothing_outlives_a_job() {
    for (ending, status) in [("exit 0", 0), ("[ $RANK = 0 ] && exit 3; wait", 3)] {
        let script = format!("{FAMILY}; {ending}");
        let mut job = Running::start(&mut locked_down(&[ICCLRUN, "-n", "2", "sh", "-c", &script]));
        let family = job.pids(2);
        assert_eq!(job.finish().status, Some(status));
        assert_eq!(family.into_iter().filter(|&pid| is_dead(pid)).count(), 6);
    }
}

#[test]
#[ignore = "needs root"]
fn nothing_is_left_whichever_of_our_processes_is_killed() {
    for victim in 0..3 {
        let script = format!("{FAMILY}; wait");
        let mut job = Running::start(&mut locked_down(&[ICCLRUN, "-n", "2", "sh", "-c", &script]));
        let family = job.pids(2);
        let agent = parent_of(family[0]);
        let ours = [job.pid(), parent_of(agent), agent];
        kill_process(ours[victim], Signal::KILL).unwrap();
        eventually("all are gone", || family.iter().chain(&ours).all(|&pid| is_dead(pid)));
    }
}

#[test]
#[ignore = "needs root"]
fn a_worker_gets_the_signal_after_its_rank() {
    let idle = "echo $$; while :; do sleep 0.1 & wait $!; done";
    let script = format!(
        "sh -c 'trap \"echo worker; exit\" TERM; {idle}' &
         trap 'sleep 1; echo rank; exit 0' TERM; {idle}"
    );
    let mut job = Running::start(&mut locked_down(&[ICCLRUN, "-n", "1", "sh", "-c", &script]));
    job.pids(2);
    job.signal(Signal::TERM);
    assert_eq!(job.finish().stdout, "rank\nworker\n");
}
