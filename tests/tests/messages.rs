//! Long queues of sends and receives: their order, their cost, their deadlines and their memory.

use std::thread;
use std::time::Duration;

use comm::{Communicator, ErrorKind, op};
use iccl_tests::{Job, Rig, as_rank, on_every_rig, probe};
use rustix::process::{Signal, getpid, kill_process};

on_every_rig! {
    long_queues_are_matched_in_any_order_of_tags,
    receives_of_one_tag_are_matched_in_the_order_of_posting,
    idle_receives_take_next_to_no_cpu,
    a_message_that_nobody_waits_for_has_no_deadline,
    a_receive_that_is_polled_for_times_out,
    messages_with_another_tag_put_off_no_deadline,
    an_idle_receive_notices_a_death,
    an_idle_receive_lets_its_peer_leave,
}

const TIMEOUT: Duration = Duration::from_secs(2);

fn impatient_world() -> Communicator {
    let world = Communicator::world().unwrap();
    world.barrier().unwrap();
    world.set_timeout(TIMEOUT);
    world
}

/// Scanning a queue for each message would take far longer than a job may.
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

/// Receives from one rank and from any are mixed, and so are short and long messages.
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

fn idle_receives_take_next_to_no_cpu(rig: &Rig) {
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

/// Rank 0 asks about one of them in each step, which is no wait either.
fn a_message_that_nobody_waits_for_has_no_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let (world, mut long) = (impatient_world(), vec![3_u8; 1 << 20]);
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

/// Meanwhile another thread makes calls, and asks about the receive between them.
fn a_receive_that_is_polled_for_times_out(rig: &Rig) {
    let program = as_rank(|| {
        let world = impatient_world();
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

fn messages_with_another_tag_put_off_no_deadline(rig: &Rig) {
    let program = as_rank(|| {
        let world = impatient_world();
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
            kill_process(getpid(), Signal::KILL).unwrap();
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
