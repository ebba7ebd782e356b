//! Long queues of sends and receives: their order, their cost, their deadlines and their memory.

use comm::{Communicator, op};
use iccl_tests::{Job, Rig, as_rank, on_every_rig};

on_every_rig! {
    long_queues_are_matched_in_any_order_of_tags,
    receives_of_one_tag_are_matched_in_the_order_of_posting,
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
