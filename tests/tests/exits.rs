//! A rank that exits loses nothing that it has sent, and does not wait for a peer that cannot
//! receive it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs, mem, process, thread};

use comm::rma::{Context, Window};
use comm::{Communicator, ErrorKind};
use iccl_tests::fabric::{PROVIDERS, StandIn, forced};
use iccl_tests::{Hosts, Job, Rig, Running, as_rank, on_every_rig, raise};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use tempfile::TempDir;

on_every_rig! {
    what_was_sent_outlives_its_sender,
    what_was_sent_outlives_a_sender_that_is_killed,
    a_stopped_receiver_holds_up_no_exit_and_loses_nothing,
    a_dead_receiver_holds_up_no_exit,
    a_forked_childs_exit_touches_nothing,
    a_put_outlives_its_sender,
}

/// The ways to end that run exit handlers.
const EXITS: [&str; 4] = ["destroy", "exit 0", "exit 3", "send in a handler"];

const LEN: usize = 16 << 10;

/// As many messages as the transport accepts with no receive posted. Over TCP, most stay in the
/// sender's kernel.
fn count() -> usize {
    match env::var("INFINICCL_TRANSPORT").as_deref() {
        Ok("ofi") => 100,
        Err(_) if env::var_os("MASTER_ADDR").is_none() => 20,
        _ => 40,
    }
}

/// Gives rank 0's sockets the buffer size that they would have on loopback, or after a long job.
fn widen_send_buffers(hosts: &Hosts) {
    hosts[0].shell("echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem");
}

fn start(rig: &Rig, job: &Job) -> Running {
    if let Rig::Hosts(hosts) = rig {
        widen_send_buffers(hosts);
    }
    rig.start(job)
}

/// Rank 0 sends messages and a broadcast, and rank 1 sends one that is never received.
fn send_all(world: &Communicator) {
    world.broadcast_in_place(&mut [7_u8; 1000], 0).unwrap();
    (0..count()).for_each(|number| world.send(&[number as u8; LEN], 1, 0).unwrap());
}

fn receive_all(world: &Communicator) {
    let mut message = [0_u8; LEN];
    world.broadcast_in_place(&mut message[..1000], 0).unwrap();
    assert_eq!(message[..1000], [7; 1000]);
    for number in 0..count() {
        world.recv(&mut message, 0, 0).unwrap();
        assert!(message == [number as u8; LEN]);
    }
}

/// A world in which rank 0 has input that it never reads. Closing such a socket resets it.
fn world_with_unread_input() -> Communicator {
    let world = Communicator::world().unwrap();
    if world.rank() == 1 {
        world.send(&[0_u8; LEN], 0, 9).unwrap();
    }
    world.barrier().unwrap();
    world
}

/// Blocks, outside of any call, until the test has called [`Cue::give`].
fn await_cue() {
    println!("awaiting the cue");
    let path = env::var_os("CUE").unwrap();
    while !Path::new(&path).exists() {
        thread::sleep(Duration::from_millis(5));
    }
}

struct Cue(TempDir);

impl Cue {
    fn for_job(job: Job) -> (Self, Job) {
        let cue = Self(TempDir::new().unwrap());
        let job = job.env("CUE", cue.0.path().join("cue"));
        (cue, job)
    }

    fn give(&self) {
        fs::write(self.0.path().join("cue"), "").unwrap();
    }
}

/// Rank 0 ends as `ENDING` says, and rank 1 receives only after the cue.
fn send_and_end() -> Vec<OsString> {
    static WORLD: OnceLock<Communicator> = OnceLock::new();
    extern "C" fn send_late() {
        WORLD.get().inspect(|world| send_all(world));
    }
    as_rank(|| {
        // SAFETY: the handler is a plain function. Being the first, it runs after the library's.
        unsafe { libc::atexit(send_late) };
        let world = world_with_unread_input();
        if world.rank() == 1 {
            await_cue();
            return receive_all(&world);
        }
        let ending = env::var("ENDING").unwrap();
        if ending == "send in a handler" {
            return WORLD.set(world).unwrap();
        }
        send_all(&world);
        match &*ending {
            "destroy" => drop(world),
            "exit 0" => mem::forget(world),
            _ => process::exit(3),
        }
    })
}

fn receives_after_every_exit(job: &Job, start: impl Fn(&Job) -> Running) {
    for ending in EXITS {
        println!("{ending}");
        let (cue, job) = Cue::for_job(job.clone().env("ENDING", ending));
        let mut running = start(&job);
        running.wait_for_end(0);
        cue.give();
        running.wait().assert_success_but(if ending == "exit 3" { &[0] } else { &[] });
    }
}

fn what_was_sent_outlives_its_sender(rig: &Rig) {
    receives_after_every_exit(&Job::new(2, send_and_end()), |job| start(rig, job));
}

/// Hosts whose network takes seconds for the messages.
fn slow_hosts() -> Hosts {
    let hosts = Hosts::new(2);
    widen_send_buffers(&hosts);
    hosts[0].shell("tc qdisc add dev eth0 root tbf rate 2mbit burst 16kb latency 100ms");
    hosts
}

#[test]
#[ignore = "needs root"]
fn what_was_sent_crosses_a_slow_network() {
    let (job, hosts) = (Job::new(2, send_and_end()), slow_hosts());
    receives_after_every_exit(&job, |job| hosts.start(job, &[0, 1]));
}

#[test]
#[ignore = "needs libfabric and root"]
fn what_was_sent_crosses_a_slow_network_over_libfabric() {
    let (job, hosts) = (Job::new(2, send_and_end()), slow_hosts());
    receives_after_every_exit(&forced(job, "tcp"), |job| hosts.start(job, &[0, 1]));
}

#[test]
#[ignore = "needs libfabric"]
fn what_was_sent_outlives_its_sender_over_libfabric() {
    let (job, standin) = (Job::new(2, send_and_end()), StandIn::build());
    let strict = standin.under(forced(job.clone(), "tcp")).env("FABRIC_STRICT", "1");
    for job in PROVIDERS.map(|provider| forced(job.clone(), provider)).iter().chain([&strict]) {
        receives_after_every_exit(job, Job::start);
    }
}

/// The receiver is slow enough to detect the death, which must be reported only after it has all
/// messages.
fn what_was_sent_outlives_a_sender_that_is_killed(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        if world.rank() == 0 {
            (0..20_u32).for_each(|number| world.send(&[number], 1, 0).unwrap());
            raise(Signal::KILL);
        }
        await_cue();
        let mut message = [0_u32];
        for number in 0..20 {
            world.recv(&mut message, 0, 0).unwrap();
            assert_eq!(message, [number]);
            // The watchdog checks only after this many calls and this much time.
            for _ in (0..300).filter(|_| number < 19) {
                world.send(&message, 1, 1).and_then(|()| world.recv(&mut message, 1, 1)).unwrap();
            }
            thread::sleep(Duration::from_millis(10));
        }
        let error = world.recv(&mut message, 0, 0).unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(0)));
    });
    let (cue, job) = Cue::for_job(Job::new(2, program));
    let mut running = start(rig, &job);
    running.wait_for_end(0);
    cue.give();
    running.wait().assert_success_but(&[0]);
}

#[test]
#[ignore = "needs root"]
fn a_thread_that_goes_on_sending_does_not_hold_up_an_exit() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        if world.rank() == 1 {
            return await_cue();
        }
        thread::spawn(move || while world.send(&[0_u8; LEN], 1, 0).is_ok() {});
        thread::sleep(Duration::from_millis(300));
    });
    let ((cue, job), hosts) = (Cue::for_job(Job::new(2, program)), slow_hosts());
    hosts[0].shell("echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_wmem");
    let mut running = hosts.start(&job, &[0, 1]);
    running.wait_for_end(0);
    cue.give();
    running.wait().assert_success();
}

/// Rank 0 sends after the cue and exits, by which time rank 1 has stopped itself.
fn send_to_a_stopped_rank() -> Vec<OsString> {
    as_rank(|| {
        let world = world_with_unread_input();
        if world.rank() == 1 {
            println!("stopping");
            raise(Signal::STOP);
            return receive_all(&world);
        }
        await_cue();
        send_all(&world);
        mem::forget(world);
    })
}

fn a_stopped_receiver_holds_up_no_exit_and_loses_nothing(rig: &Rig) {
    let (cue, job) = Cue::for_job(Job::new(2, send_to_a_stopped_rank()));
    let mut running = start(rig, &job);
    running.wait_for_output(1, "stopping");
    cue.give();
    running.wait_for_end(0);
    running.signal(1, Signal::CONT);
    running.wait().assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn a_stopped_peer_holds_up_no_exit_over_libfabric() {
    let program = as_rank(|| {
        let world = world_with_unread_input();
        await_cue();
        mem::forget(world);
    });
    for (provider, signal) in
        PROVIDERS.iter().flat_map(|it| [(it, Signal::STOP), (it, Signal::KILL)])
    {
        let (cue, job) = Cue::for_job(forced(Job::new(2, &program), provider));
        let mut running = job.start();
        (0..2).for_each(|rank| _ = running.wait_for_output(rank, "awaiting the cue"));
        running.signal(1, signal);
        // Until one of its threads has taken the signal, the others run on and could see the cue.
        if signal == Signal::STOP {
            running.wait_for_stop(1);
        }
        cue.give();
        running.wait_for_end(0);
        running.signal(1, Signal::KILL);
        running.wait().assert_success_but(&[1]);
    }
}

fn a_dead_receiver_holds_up_no_exit(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_unread_input();
        if world.rank() == 0 {
            send_all(&world);
        }
        await_cue();
        mem::forget(world);
    });
    let (cue, job) = Cue::for_job(Job::new(2, program));
    let mut running = start(rig, &job);
    running.wait_for_output(0, "awaiting the cue");
    running.signal(1, Signal::KILL);
    running.wait_for_end(1);
    cue.give();
    running.wait().assert_success_but(&[1]);
}

fn a_forked_childs_exit_touches_nothing(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_unread_input();
        if world.rank() == 1 {
            await_cue();
            return receive_all(&world);
        }
        send_all(&world);
        // SAFETY: the child only exits.
        let child = Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| process::exit(0));
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        mem::forget(world);
    });
    let (cue, job) = Cue::for_job(Job::new(2, program));
    let mut running = start(rig, &job);
    running.wait_for_end(0);
    cue.give();
    running.wait().assert_success();
}

fn put_and_exit() -> Vec<OsString> {
    as_rank(|| {
        let (world, mut bytes) = (Communicator::world().unwrap(), vec![5_u8; 16 << 20]);
        let window = Window::new(&world, bytes.len()).unwrap();
        if world.rank() == 0 {
            let context = Context::default_of(&world).unwrap();
            context.put(&bytes, window.at(1, 0)).unwrap();
            process::exit(0);
        }
        await_cue();
        window.read(0, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == 5));
    })
}

fn reads_the_put(job: Job, start: impl Fn(&Job) -> Running) {
    let (cue, job) = Cue::for_job(job);
    let mut running = start(&job);
    running.wait_for_end(0);
    cue.give();
    running.wait().assert_success();
}

fn a_put_outlives_its_sender(rig: &Rig) {
    reads_the_put(Job::new(2, put_and_exit()), |job| rig.start(job));
}

#[test]
#[ignore = "needs libfabric"]
fn a_put_outlives_its_sender_over_libfabric() {
    let job = Job::new(2, put_and_exit());
    PROVIDERS.iter().for_each(|provider| reads_the_put(forced(job.clone(), provider), Job::start));
}
