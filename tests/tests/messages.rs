//! Long queues of sends and receives: their order, their cost, their deadlines and their memory.

use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use comm::{Communicator, ErrorKind, op};
use iccl_tests::fabric::{PROVIDERS, forced};
use iccl_tests::{Job, Rig, as_rank, on_every_rig, probe, raise};
use rustix::process::Signal;

on_every_rig! {
    long_queues_are_matched_in_any_order_of_tags,
    receives_of_one_tag_are_matched_in_the_order_of_posting,
    idle_receives_take_almost_no_cpu,
    a_message_that_nobody_waits_for_has_no_deadline,
    a_receive_that_is_polled_for_times_out,
    messages_with_another_tag_do_not_extend_the_deadline,
    an_idle_receive_notices_a_death,
    an_idle_probe_notices_a_death,
    an_idle_receive_lets_its_peer_leave,
    unexpected_messages_may_exceed_a_receivers_buffer,
    ranks_that_are_both_out_of_buffer_space_go_on,
    one_senders_unexpected_messages_hold_up_no_others,
    a_credit_update_for_a_sender_that_has_left_loses_nothing,
    small_sends_pass_a_large_one_that_waits,
    two_ranks_may_send_each_other_more_than_a_transport_holds,
}

const TIMEOUT: Duration = Duration::from_secs(2);

fn world_with_short_timeout() -> Communicator {
    let world = Communicator::world().unwrap();
    world.barrier().unwrap();
    world.set_timeout(TIMEOUT).unwrap();
    world
}

/// Scanning a queue for each message would exceed the job's time limit by far.
fn long_queues_are_matched_in_any_order_of_tags(rig: &Rig) {
    const COUNT: u32 = 300_000;
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let tags = Vec::from_iter(0..COUNT);
        for (is_posted_first, is_from_any) in [(false, false), (true, false), (true, true)] {
            if world.rank() == 0 {
                world.recv(&mut [0_u8], 1, 0).unwrap();
                let mut group = world.group();
                tags.chunks(1).for_each(|tag| group.add(op::send(tag, 1, tag[0])).unwrap());
                group.run().unwrap();
                continue;
            }
            let (mut received, mut group) = (vec![u32::MAX; tags.len()], world.group());
            if !is_posted_first {
                world.send(&[0_u8], 0, 0).unwrap();
            }
            for (place, &tag) in received.chunks_mut(1).zip(&tags).rev() {
                match (is_posted_first, is_from_any) {
                    (false, _) => world.recv(place, 0, tag).unwrap(),
                    (true, false) => group.add(op::recv(place, 0, tag)).unwrap(),
                    (true, true) => group.add(op::recv_any(place, tag)).unwrap(),
                }
            }
            if is_posted_first {
                group.add(op::send(&[0_u8][..], 0, 0)).unwrap();
            }
            group.run().unwrap();
            assert!(received == tags);
        }
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

/// Receives from one rank and from any rank are mixed, and so are small and large messages.
fn receives_of_one_tag_are_matched_in_the_order_of_posting(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let len = |number: u32| if number.is_multiple_of(7) { 70_000 } else { 1 };
        let mut numbers = Vec::from_iter(0..300_u32);
        if world.rank() == 1 {
            numbers.sort_by_key(|number| 2 - number % 3);
        }
        let start = |&number: &u32| {
            let (tag, empty) = (number % 3, vec![u32::MAX; len(number)]);
            let call = match world.rank() {
                0 => op::send(vec![number; len(number)], 1, tag),
                _ if number % 5 < 2 => op::recv_any(empty, tag),
                _ => op::recv(empty, 0, tag),
            };
            (number, world.start(call).unwrap())
        };
        for first in 0..2 {
            let early = (world.rank() == first).then(|| Vec::from_iter(numbers.iter().map(start)));
            world.barrier().unwrap();
            for (number, request) in early.unwrap_or_else(|| numbers.iter().map(start).collect()) {
                assert!(request.wait().unwrap().iter().all(|&it| it == number));
            }
        }
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn idle_receives_take_almost_no_cpu(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let mut group = world.group();
        (0..400_000)
            .for_each(|tag| group.add(op::recv(vec![0_u8], 1 - world.rank(), tag)).unwrap());
        let _receives = group.start().unwrap();
        world.barrier().unwrap();
        let share = probe::cpu_share(|| thread::sleep(Duration::from_secs(2)));
        assert!(share < 0.05, "{share}");
        world.barrier().unwrap();
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

/// Rank 0 polls one of the requests in each step, which does not count as waiting.
fn a_message_that_nobody_waits_for_has_no_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let (world, mut long) = (world_with_short_timeout(), vec![3_u8; 1 << 20]);
        let calls = [op::recv(vec![0_u8], 1, 0), op::recv_any(vec![0_u8], 1)];
        let calls = calls.into_iter().chain([op::send(long.clone(), 1, 2)]);
        let requests = calls.filter(|_| world.rank() == 0).map(|call| world.start(call).unwrap());
        let requests = Vec::from_iter(requests);
        for _ in 0..100 {
            assert!(requests.first().is_none_or(|request| !request.is_done()));
            thread::sleep(TIMEOUT / 50);
            world.barrier().unwrap();
        }
        if world.rank() == 0 {
            return requests.into_iter().for_each(|it| assert_eq!(it.wait().unwrap()[0], 3));
        }
        // The deadline counts from the start of the wait.
        thread::sleep(TIMEOUT / 10);
        (0..2).for_each(|tag| world.send(&[3_u8], 0, tag).unwrap());
        world.recv(&mut long, 0, 2).unwrap();
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

/// Meanwhile another thread makes calls, and polls the receive between them.
fn a_receive_that_is_polled_for_times_out(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        let request = (world.rank() == 0).then(|| world.start(op::recv(vec![0_u8], 1, 0)).unwrap());
        let is_done = || request.as_ref().is_none_or(comm::Request::is_done);
        thread::scope(|scope| {
            scope.spawn(|| {
                while world.barrier().is_ok() {
                    is_done();
                    thread::sleep(Duration::from_millis(10));
                }
            });
            while !is_done() {
                thread::sleep(Duration::from_millis(50));
            }
        });
        let error = world.status().unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)), "{error}");
        assert!(error.to_string().contains("recv"), "{error}");
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn messages_with_another_tag_do_not_extend_the_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let world = world_with_short_timeout();
        if world.rank() == 0 {
            let error = world.recv(&mut [0_u8], 1, 0).unwrap_err();
            return assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)));
        }
        while world.send(&[0_u8], 0, 1).is_ok() {
            thread::sleep(Duration::from_millis(50));
        }
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn an_idle_receive_notices_a_death(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let _receive = world.start(op::recv(vec![0_u8], 1, 0)).unwrap();
        if world.rank() == 1 {
            world.recv(&mut [0_u8], 0, 1).unwrap();
            raise(Signal::KILL);
        }
        world.send(&[0_u8], 1, 1).unwrap();
        while world.status().is_ok() {
            thread::sleep(Duration::from_millis(10));
        }
        let error = world.status().unwrap_err();
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)), "{error}");
    });
    rig.start(&Job::new(2, program)).wait().assert_success_but(&[1]);
}

/// The probes have no timeout. What the dead rank had sent is still received.
fn an_idle_probe_notices_a_death(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let other = world.split(Some(0), 0).unwrap().unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            world.send(&[7_u8], 0, 1).unwrap();
            world.recv(&mut [0_u8], 0, 0).unwrap();
            raise(Signal::KILL);
        }
        let envelope = world.probe(None, None).unwrap();
        world.send(&[0_u8], 1, 0).unwrap();
        let blocked = other.run(op::probe(None, None).timeout(Duration::MAX)).unwrap_err();
        assert_eq!(world.recv_vec::<u8>(None, None).unwrap(), (vec![7], envelope));
        while world.try_probe(None, None).is_ok() {
            thread::sleep(Duration::from_millis(10));
        }
        for error in [blocked, world.status().unwrap_err()] {
            assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)), "{error}");
        }
    });
    rig.start(&Job::new(2, program)).wait().assert_success_but(&[1]);
}

/// On three hosts, rank 3 shares one with rank 0, and can tell that it has left and not died.
fn an_idle_receive_lets_its_peer_leave(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        world.barrier().unwrap();
        if world.rank() == 3 {
            let receive = world.start(op::recv(vec![0_u8], 0, 0)).unwrap();
            thread::sleep(Duration::from_secs(1));
            world.status().unwrap();
            let error = receive.wait().unwrap_err().error;
            assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(0)), "{error}");
        }
    });
    rig.start(&Job::new(4, program)).wait().assert_success();
}

/// Small enough to be sent eagerly on every transport.
const SMALL: usize = 100 << 10;

/// Three times as many such messages as a receiver can buffer.
const FLOOD: usize = 2000;

/// Message `number` of a flood. Some are empty.
fn part(bytes: &[u8], number: usize) -> &[u8] {
    &bytes[number..][..if number % 50 == 9 { 0 } else { SMALL }]
}

fn flood_bytes() -> Vec<u8> {
    (0..SMALL + FLOOD).map(|at| (at % 251) as u8).collect()
}

/// Sends a flood with tag 0, and then one message with tag 1.
fn flood(world: &Communicator, peer: usize) {
    let (bytes, mut group) = (flood_bytes(), world.group());
    (0..FLOOD).for_each(|number| group.add(op::send(part(&bytes, number), peer, 0)).unwrap());
    group.add(op::send(&bytes[..1], peer, 1)).unwrap();
    group.run().unwrap();
}

/// Receives the last message of a flood, and calls `meanwhile` before it receives the others.
fn receive_last_first(world: &Communicator, peer: usize, meanwhile: impl FnOnce()) {
    let (bytes, mut message, before) = (flood_bytes(), vec![0_u8; SMALL], probe::pss());
    world.recv(&mut message[..1], peer, 1).unwrap();
    assert!(probe::pss() < before + (110 << 20));
    meanwhile();
    for expected in (0..FLOOD).map(|number| part(&bytes, number)) {
        world.recv(&mut message[..expected.len()], peer, 0).unwrap();
        assert!(message[..expected.len()] == *expected);
    }
}

/// This completes only if a small send returns before its receive is posted.
fn send_across_a_barrier(world: &Communicator, sender: usize, receiver: usize) {
    if world.rank() == sender {
        world.send(&[7_u8; 1000], receiver, 2).unwrap();
    }
    world.barrier().unwrap();
    if world.rank() == receiver {
        world.recv(&mut [0_u8; 1000], sender, 2).unwrap();
    }
}

fn flood_and_recover() -> Vec<OsString> {
    as_rank(|| {
        let world = Communicator::world().unwrap();
        match world.rank() {
            0 => flood(&world, 1),
            _ => receive_last_first(&world, 0, || ()),
        }
        send_across_a_barrier(&world, 0, 1);
    })
}

fn unexpected_messages_may_exceed_a_receivers_buffer(rig: &Rig) {
    rig.start(&Job::new(2, flood_and_recover())).wait().assert_success();
}

fn ranks_that_are_both_out_of_buffer_space_go_on(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| flood(&world, 1 - world.rank()));
            receive_last_first(&world, 1 - world.rank(), || ());
        });
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

/// While rank 0's flood fills rank 1's buffer for unexpected messages, rank 2's small sends still
/// return at once.
fn one_senders_unexpected_messages_hold_up_no_others(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let pair = world.split((world.rank() > 0).then_some(0), 0).unwrap();
        let barrier = || pair.as_ref().unwrap().barrier().unwrap();
        match world.rank() {
            0 => flood(&world, 1),
            1 => receive_last_first(&world, 0, || {
                for _ in 0..100 {
                    (0..2).for_each(|_| barrier());
                    [1, 0]
                        .into_iter()
                        .for_each(|tag| world.recv(&mut [0_u8; 16 << 10], 2, tag).unwrap());
                }
            }),
            _ => (0..100).for_each(|_| {
                barrier();
                (0..2).for_each(|tag| world.send(&[0_u8; 16 << 10], 1, tag).unwrap());
                barrier();
            }),
        }
    });
    rig.start(&Job::new(3, program)).wait().assert_success();
}

/// Rank 2 exceeds its share of rank 1's full buffer, but sends too little to check for a reply.
fn overfill_and_leave() -> Vec<OsString> {
    as_rank(|| {
        let (world, mut message) = (Communicator::world().unwrap(), [0_u8; 16 << 10]);
        match world.rank() {
            0 => flood(&world, 1),
            1 => receive_last_first(&world, 0, || {
                world.send(&[0_u8], 2, 0).unwrap();
                for tag in (0..40).rev() {
                    world.recv(&mut message, 2, tag.into()).unwrap();
                    assert!(message == [tag; 16 << 10]);
                    thread::sleep(Duration::from_millis(25));
                }
                // Longer than the libfabric transport defers the error of a send.
                thread::sleep(Duration::from_secs(2));
            }),
            _ => {
                world.recv(&mut [0_u8], 1, 0).unwrap();
                let mut group = world.group();
                for tag in 0..40_u8 {
                    group.add(op::send(vec![tag; 16 << 10], 1, tag.into())).unwrap();
                }
                group.run().unwrap();
            }
        }
    })
}

fn a_credit_update_for_a_sender_that_has_left_loses_nothing(rig: &Rig) {
    rig.start(&Job::new(3, overfill_and_leave())).wait().assert_success();
}

fn small_sends_pass_a_large_one_that_waits(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let peer = 1 - world.rank();
        let long = world.start(op::send(vec![9_u8; 8 << 20], peer, 9)).unwrap();
        for _ in 0..2000 {
            world.send(&[0_u8; 1 << 10], peer, 0).unwrap();
            world.recv(&mut [0_u8; 1 << 10], peer, 0).unwrap();
        }
        let mut received = vec![0_u8; 8 << 20];
        world.recv(&mut received, peer, 9).unwrap();
        assert!(received == long.wait().unwrap());
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn two_ranks_may_send_each_other_more_than_a_transport_holds(rig: &Rig) {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let (peer, mut message) = (1 - world.rank(), [0_u32; 4 << 10]);
        (0..1000_u32).for_each(|number| world.send(&[number; 4 << 10], peer, 0).unwrap());
        for number in 0..1000 {
            world.recv(&mut message, peer, 0).unwrap();
            assert!(message == [number; 4 << 10]);
        }
    });
    rig.start(&Job::new(2, program)).wait().assert_success();
}

fn passes_over_libfabric(job: &Job) {
    // Below the job's limit, so that a rank that waits in vain says for what.
    let job = job.clone().env("INFINICCL_TIMEOUT", "60");
    PROVIDERS.iter().for_each(|provider| _ = forced(job.clone(), provider).run().assert_success());
}

#[test]
#[ignore = "needs libfabric"]
fn unexpected_messages_may_exceed_a_receivers_buffer_over_libfabric() {
    passes_over_libfabric(&Job::new(2, flood_and_recover()));
}

#[test]
#[ignore = "needs libfabric"]
fn a_credit_update_for_a_sender_that_has_left_loses_nothing_over_libfabric() {
    passes_over_libfabric(&Job::new(3, overfill_and_leave()));
}
