//! Ranks that die, stop, leave or make mismatched calls, on every transport.

use std::time::Duration;
use std::{env, process, thread};

use comm::ReduceOp::{Max, Sum};
use comm::{Communicator, Config, Error, ErrorKind, HostBuffer, op};
use iccl_tests::{Hosts, Job, Rig, as_rank, on_every_rig, probe, raise};
use rustix::process::Signal;

on_every_rig! {
    every_survivor_names_a_killed_rank,
    a_death_is_seen_though_a_forked_child_lives_on,
    a_rank_that_exits_or_panics_in_mid_job_is_named,
    a_stopped_rank_is_named_at_the_deadline,
    a_timeout_groups_the_ranks_by_where_they_are,
    a_message_blames_the_end_of_the_chain,
    ranks_that_disagree_are_shown_both_calls,
    two_receivers_do_not_wait_out_the_deadline,
    two_senders_are_caught_by_their_next_barrier,
    an_abort_reaches_every_rank,
    what_a_rank_sent_before_it_exited_is_delivered,
    two_large_sends_time_out_and_suggest_a_group,
    survivors_shrink_and_go_on,
    different_sets_of_ranks_may_shrink_one_communicator,
}

/// With this timeout, a test that passes has not waited for it: the job's limit comes first.
fn world() -> Communicator {
    Config::new().timeout(Duration::from_secs(3600)).world().unwrap()
}

/// The ranks finish starting before the short timeout begins to count.
fn world_with_short_timeout() -> Communicator {
    world().barrier().unwrap();
    let world = Config::new().timeout(Duration::from_secs(3)).world().unwrap();
    world.barrier().unwrap();
    world
}

fn until_it_fails(world: &Communicator) -> Error {
    let mut buffer = vec![0_f32; 50_000];
    std::iter::repeat_with(|| world.all_reduce_in_place(&mut buffer, Sum))
        .find_map(Result::err)
        .unwrap()
}

fn await_failure(world: &Communicator) -> Error {
    loop {
        match world.status() {
            Ok(()) => thread::sleep(Duration::from_millis(10)),
            Err(error) => return error,
        }
    }
}

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, culprit: Option<usize>, phrases: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(culprit.is_none() || error.culprit() == culprit, "{error}");
    assert!(phrases.iter().all(|phrase| error.to_string().contains(phrase)), "{error}");
}

fn victim() -> usize {
    env::var("VICTIM").unwrap().parse().unwrap()
}

/// Runs five ranks twice. On three hosts, rank 0 has a local peer and rank 2 has none.
fn with_each_victim(rig: &Rig, program: Vec<std::ffi::OsString>) {
    for victim in [0, 2] {
        let job = Job::new(5, &program).env("VICTIM", victim.to_string());
        rig.start(&job).wait().assert_success_but(&[victim]);
    }
}

fn every_survivor_names_a_killed_rank(rig: &Rig) {
    let program = as_rank(|| {
        let (world, mut pid) = (world(), [process::id()]);
        world.broadcast_in_place(&mut pid, victim()).unwrap();
        if world.barrier().is_ok() && world.rank() == victim() {
            raise(Signal::KILL);
        }
        let place = format!("(pid {} on ", pid[0]);
        assert_error(&until_it_fails(&world), ErrorKind::PeerLost, Some(victim()), &[&place]);
    });
    with_each_victim(rig, program);
}

fn a_death_is_seen_though_a_forked_child_lives_on(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        if world.barrier().is_ok() && world.rank() == victim() {
            // SAFETY: the child only sleeps, until the harness ends its process group.
            while unsafe { libc::fork() == 0 && libc::sleep(1000) == 0 } {}
            raise(Signal::KILL);
        }
        assert_error(&until_it_fails(&world), ErrorKind::PeerLost, Some(victim()), &[]);
    });
    with_each_victim(rig, program);
}

fn a_rank_that_exits_or_panics_in_mid_job_is_named(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        if world.barrier().is_ok() && world.rank() == victim() {
            assert_eq!(victim(), 0, "a panic");
            process::exit(3);
        }
        assert_error(&until_it_fails(&world), ErrorKind::PeerLost, Some(victim()), &[]);
    });
    with_each_victim(rig, program);
}

fn a_stopped_rank_is_named_at_the_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        if world.rank() == 3 {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(30));
                raise(Signal::STOP);
            });
        }
        assert_error(&until_it_fails(&world), ErrorKind::Timeout, Some(3), &[]);
    });
    let mut running = rig.start(&Job::new(5, program));
    [0, 1, 2, 4].into_iter().for_each(|rank| running.wait_for_end(rank));
    running.signal(3, Signal::KILL);
    running.wait().assert_success_but(&[3]);
}

fn a_timeout_groups_the_ranks_by_where_they_are(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        let error = if world.rank() == 4 { await_failure(&world) } else { until_it_fails(&world) };
        let places = "ranks 0-3 wait in all_reduce #1; rank 4 last finished barrier #0";
        assert_error(&error, ErrorKind::Timeout, Some(4), &[places]);
    });
    rig.start(&Job::new(5, program)).wait().assert_success();
}

fn a_message_blames_the_end_of_the_chain(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        // Rank 0 starts to wait first.
        thread::sleep(Duration::from_millis(300) * world.rank() as u32);
        let error = match world.rank() {
            3 => await_failure(&world),
            rank => world.recv(&mut [0_u8], rank + 1, 0).unwrap_err(),
        };
        assert_error(&error, ErrorKind::Timeout, Some(3), &[]);
    });
    rig.start(&Job::new(4, program)).wait().assert_success();
}

#[test]
fn a_chain_leads_to_the_reader_that_keeps_a_senders_credits() {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        // That is more than a rank's handoff buffers hold, so the rest takes credits.
        let gather = |root| world.gather(&vec![0_u8; 2 << 20], &mut [0_u8; 0], root);
        let error = match world.rank() {
            0 => {
                thread::sleep(Duration::from_millis(300));
                gather(2).and_then(|()| gather(1)).unwrap_err()
            }
            1 => world.recv(&mut [0_u8], 0, 0).unwrap_err(),
            _ => await_failure(&world),
        };
        assert_error(&error, ErrorKind::Timeout, Some(2), &[]);
    });
    Job::new(3, program).start().wait().assert_success();
}

fn ranks_that_disagree_are_shown_both_calls(rig: &Rig) {
    let program = as_rank(|| {
        let worlds = [(); 5].map(|()| world());
        let odd_calls = [
            "all_reduce(7 x i32, sum)",
            "all_reduce(900000 x i32, sum)",
            "all_reduce(8 x f32, sum)",
            "all_reduce(8 x i32, max)",
            "reduce(8 x i32, sum, root 2)",
        ];
        for (index, (world, odd_call)) in worlds.iter().zip(odd_calls).enumerate() {
            let outcome = match (world.rank(), index) {
                (2, 0) => world.all_reduce_in_place(&mut [0; 7], Sum),
                (2, 1) => world.all_reduce_in_place(&mut vec![0; 900_000], Sum),
                (2, 2) => world.all_reduce_in_place(&mut [0_f32; 8], Sum),
                (2, 3) => world.all_reduce_in_place(&mut [0; 8], Max),
                (2, _) => world.reduce_in_place(&mut [0; 8], Sum, 2),
                _ => world.all_reduce_in_place(&mut [0; 8], Sum),
            };
            let error = outcome.err().unwrap_or_else(|| {
                assert_eq!(world.rank(), 2, "only a rank that had all its data may succeed");
                await_failure(world)
            });
            let both = [&format!("rank 2 called {odd_call}"), "called all_reduce(8 x i32, sum)"];
            assert_error(&error, ErrorKind::Mismatch, None, &both);
        }
    });
    rig.start(&Job::new(4, program)).wait().assert_success();
}

fn two_receivers_do_not_wait_out_the_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        let error = world.broadcast_in_place(&mut [0_u8; 4], 1 - world.rank()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, None, &["root 0)", "root 1)"]);
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn two_senders_are_caught_by_their_next_barrier(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        let sent = world.broadcast_in_place(&mut [0_u8; 4], world.rank());
        let error = sent.and_then(|()| world.barrier()).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, None, &["root 0)", "root 1)"]);
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn an_abort_reaches_every_rank(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        let error = match (world.barrier(), world.rank()) {
            (Err(error), _) => error,
            (_, 1) => return world.abort(),
            (_, 2) => await_failure(&world),
            _ => world.recv_any(&mut [0_u8], 0).unwrap_err(),
        };
        assert_error(&error, ErrorKind::Aborted, Some(1), &[]);
    });
    rig.start(&Job::new(5, program)).wait().assert_success();
}

fn what_a_rank_sent_before_it_exited_is_delivered(rig: &Rig) {
    let program = as_rank(|| {
        let (world, mut message) = (world(), vec![7_u8; 20_000]);
        if world.rank() == 0 {
            world.send(&message, 1, 0).unwrap();
            return world.broadcast_in_place(&mut [5_u8], 0).unwrap();
        }
        thread::sleep(Duration::from_millis(700));
        message.fill(0);
        world.recv(&mut message, 0, 0).unwrap();
        world.broadcast_in_place(&mut message[..1], 0).unwrap();
        assert!(message[0] == 5 && message[1..].iter().all(|&byte| byte == 7));
        assert_error(
            &world.recv(&mut message, 0, 0).unwrap_err(),
            ErrorKind::PeerLost,
            Some(0),
            &["left"],
        );
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn two_large_sends_time_out_and_suggest_a_group(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        let error = world.send(&vec![0_u8; 8 << 20], 1 - world.rank(), 0).unwrap_err();
        assert_error(&error, ErrorKind::Timeout, None, &["must do so in a group"]);
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn survivors_shrink_and_go_on(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        if world.barrier().is_ok() && world.rank() == victim() {
            raise(Signal::KILL);
        }
        let left = world.shrink(&[until_it_fails(&world).culprit().unwrap()]).unwrap();
        assert_eq!(
            (left.rank(), left.size()),
            (world.rank() - usize::from(world.rank() > victim()), 4)
        );
        drop(world);
        probe::exercise(&left);
        if left.rank() != 1 {
            probe::exercise(&left.shrink(&[1]).unwrap());
        }
    });
    with_each_victim(rig, program);
}

fn different_sets_of_ranks_may_shrink_one_communicator(rig: &Rig) {
    let program = as_rank(|| {
        let world = world();
        let (rank, other_pair) = (world.rank(), [[2, 3], [0, 1]][world.rank() / 2]);
        probe::exercise(&world.shrink(&other_pair).unwrap());
        if rank < 2 {
            probe::exercise(&world.shrink(&other_pair).unwrap());
        }
        probe::exercise(&world.shrink(&[1 - rank % 2, 3 - rank % 2]).unwrap());
    });
    rig.start(&Job::new(4, program)).wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn a_lost_host_is_named_at_the_deadline() {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        println!("joined");
        let error = until_it_fails(&world);
        assert_error(
            &error,
            ErrorKind::Timeout,
            Some(2).filter(|_| world.rank() != 2),
            &["did not answer"],
        );
    });
    let hosts = Hosts::new(3);
    let mut running = hosts.start(&Job::new(5, program), &[0, 1, 2, 0, 1]);
    (0..5).for_each(|rank| _ = running.wait_for_output(rank, "joined"));
    hosts.cut_off(2);
    running.wait().assert_success();
}

#[test]
#[ignore = "needs root"]
fn a_slow_host_hears_of_a_failure_before_its_reporter_leaves() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        if world.rank() == 1 {
            world.send(&[0_u8], 0, 0).unwrap();
            raise(Signal::STOP);
            return assert_error(&until_it_fails(&world), ErrorKind::Aborted, Some(0), &[]);
        }
        world.recv(&mut [0_u8], 1, 0).unwrap();
        thread::sleep(Duration::from_millis(100));
        world.abort();
        world.status().unwrap_err();
        println!("aborted");
        if env::var("EXITS").unwrap() == "1" {
            process::exit(0);
        }
    });
    for exits in ["0", "1"] {
        let hosts = Hosts::new(2);
        let mut running = hosts.start(&Job::new(2, &program).env("EXITS", exits), &[0, 1]);
        running.wait_for_stop(1);
        running.wait_for_output(0, "aborted");
        thread::sleep(Duration::from_millis(100));
        running.signal(1, Signal::CONT);
        running.wait().assert_success();
    }
}

#[test]
fn a_zero_copy_buffer_that_was_reused_is_never_taken_for_the_data() {
    let ranks = Config::new().threads(2).unwrap();
    let mut buffer = HostBuffer::<u8>::zeroed(32 << 10).unwrap();
    buffer.fill(1);
    let request = ranks[0].start(op::scatter_in_place(buffer, 0)).unwrap();
    assert!(!request.is_done(), "a zero-copy send ends only when it has been read");
    // Leaving records no failure, so only the zero-copy send's own state can reveal it.
    drop(request);
    let [sender, reader] = ranks.try_into().unwrap();
    drop(sender);
    let error = reader.scatter(&[], &mut vec![0_u8; 16 << 10], 0).unwrap_err();
    assert_error(&error, ErrorKind::PeerLost, Some(0), &["while its data was being read"]);
}
