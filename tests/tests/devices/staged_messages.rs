//! Large staged messages that streams wait for, alone and in groups.

use comm::{Communicator, DataType, DeviceBuffer, RawBuffer, op};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;

use crate::unordered::{copies_logged, pattern};

/// More rounds than a ring has slots, with a short last one.
const COUNT: usize = (5 << 18) + 3;

#[test]
fn they_take_an_unpinned_copy_only_for_a_peer_in_host_memory() {
    let program = as_rank(|| {
        comm::init_logging().unwrap();
        let comm = Communicator::world().unwrap();
        let data = pattern(1, COUNT);
        let mut buffer = DeviceBuffer::<u32>::zeroed(comm.device(), COUNT).unwrap();
        if comm.rank() == 0 {
            let input = DeviceBuffer::from_slice(comm.device(), &data).unwrap();
            (0..2).for_each(|_| comm.send(&input, 1, 4).unwrap());
            comm.recv(&mut buffer, 1, 4).unwrap();
        } else {
            assert_eq!(comm.recv_any(&mut buffer, 4).unwrap(), 0);
            let mut on_host = vec![0_u32; COUNT];
            comm.recv(&mut on_host, 0, 4).and_then(|()| comm.send(&on_host, 0, 4)).unwrap();
        }
        comm.synchronize().unwrap();
        assert!(buffer.to_vec().unwrap() == data);
    });
    for (ranks, transport) in [("nvidia metax", "auto"), ("moore nvidia", "tcp")] {
        let devices = Devices::of(ranks);
        let job = devices.job(&program).env("INFINICCL_TRANSPORT", transport);
        let outcome = devices.run(&job.env("INFINICCL_LOG", "debug"));
        assert_eq!(copies_logged(outcome.assert_success(), 0), 1);
    }
}

/// Each rank's group has a send and a receive for both of its neighbours.
#[test]
fn a_group_is_pipelined_in_both_directions() {
    const TURNS: usize = 4;
    let program = as_rank(|| {
        comm::init_logging().unwrap();
        let comm = Communicator::world().unwrap();
        let (rank, size) = (comm.rank(), comm.size());
        let neighbours = [(rank + size - 1) % size, (rank + 1) % size];
        let data = |from: usize, to: usize| pattern(from * size + to, COUNT);
        let inputs = neighbours.map(|to| DeviceBuffer::from_slice(comm.device(), &data(rank, to)));
        for _ in 0..TURNS {
            let mut outputs = [(); 2].map(|()| DeviceBuffer::zeroed(comm.device(), COUNT).unwrap());
            comm.barrier().unwrap();
            let mut group = comm.group();
            for ((peer, input), output) in neighbours.into_iter().zip(&inputs).zip(&mut outputs) {
                group.add(op::send(input.as_ref().unwrap(), peer, 0)).unwrap();
                group.add(op::recv::<u32, _>(output, peer, 0)).unwrap();
            }
            group.run().and_then(|_| comm.synchronize()).unwrap();
            for (from, output) in neighbours.into_iter().zip(&outputs) {
                assert!(output.to_vec().unwrap() == data(from, rank));
            }
        }
    });
    let devices = Devices::of("nvidia metax moore");
    let outcome = devices.run(&devices.job(&program).env("INFINICCL_LOG", "debug"));
    // Usually none takes a copy, but a rank does not wait long for a peer that gets no CPU time.
    let copies: usize = (0..3).map(|rank| copies_logged(outcome.assert_success(), rank)).sum();
    assert!(copies < 3 * 2 * TURNS, "{copies}");
}

/// Rank 0 has one group. Rank 1 makes the matching calls in a group, or one by one in any order, and
/// some of them on host memory.
#[test]
fn a_group_completes_in_whatever_order_its_peer_calls() {
    // Whether rank 0 sends it, and its length. The position is its tag.
    const MESSAGES: [(bool, usize); 6] = {
        const LARGE: usize = (1 << 18) + 3;
        [(true, COUNT), (true, LARGE), (true, 5), (false, COUNT), (false, LARGE), (false, 5)]
    };
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let (rank, mut rng) = (comm.rank(), fastrand::Rng::with_seed(1));
        for turn in 0..8 {
            let data = |tag: usize| pattern(turn * MESSAGES.len() + tag, MESSAGES[tag].1);
            let is_send = |tag: usize| MESSAGES[tag].0 == (rank == 0);
            let initial = |tag| if is_send(tag) { data(tag) } else { vec![0; MESSAGES[tag].1] };
            let mut calls =
                Vec::from_iter((0..MESSAGES.len()).map(|tag| {
                    (tag, DeviceBuffer::from_slice(comm.device(), &initial(tag)).unwrap())
                }));
            (0..=rank).for_each(|_| rng.shuffle(&mut calls));
            let calls_per_group = if rank == 0 { 6 } else { [1, 6, 1, 2][turn % 4] };
            for (index, calls) in calls.chunks_mut(calls_per_group).enumerate() {
                if let [(tag, buffer)] = calls
                    && turn % 4 == 2
                    && index % 2 == 0
                {
                    let mut on_host = initial(*tag);
                    if is_send(*tag) {
                        comm.send(&on_host, 0, *tag as u32).unwrap();
                    } else {
                        comm.recv(&mut on_host, 0, *tag as u32).unwrap();
                        buffer.copy_from_slice(&on_host).unwrap();
                    }
                    continue;
                }
                let mut group = comm.group();
                for (tag, buffer) in calls {
                    if is_send(*tag) {
                        group.add(op::send(&*buffer, 1 - rank, *tag as u32)).unwrap();
                    } else {
                        group.add(op::recv(buffer, 1 - rank, *tag as u32)).unwrap();
                    }
                }
                group.run().and_then(|_| comm.synchronize()).unwrap();
            }
            for (tag, buffer) in &calls {
                assert!(buffer.to_vec().unwrap() == data(*tag), "turn {turn}, tag {tag}");
            }
        }
    });
    let pair = || Devices::of("nvidia metax");
    for (devices, transport) in [
        (pair(), "tcp"),
        (pair().with(|_, it| it.hardware_queues(1)), "auto"),
        (pair().with(|_, it| it.without_stream_waits()), "auto"),
    ] {
        devices.run(&devices.job(&program).env("INFINICCL_TRANSPORT", transport)).assert_success();
    }
}

/// Rank 1 receives only after it has sent, by when rank 0's buffer could have been overwritten.
#[test]
fn a_group_sends_what_its_buffer_held_before_it_received() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        let mut buffer = DeviceBuffer::from_slice(comm.device(), &pattern(rank, COUNT)).unwrap();
        if rank == 0 {
            // SAFETY: the buffer is left alone until the communicator has been synchronised.
            let [input, output] = [(); 2]
                .map(|()| unsafe { RawBuffer::new(buffer.as_mut_ptr(), COUNT, DataType::U32) });
            let mut group = comm.group();
            group.add(op::send(input, peer, 0)).unwrap();
            group.add(op::recv(output, peer, 0)).unwrap();
            group.run().unwrap();
        } else {
            comm.send(&buffer, peer, 0).and_then(|()| comm.recv(&mut buffer, peer, 0)).unwrap();
        }
        comm.synchronize().unwrap();
        assert!(buffer.to_vec().unwrap() == pattern(peer, COUNT));
    });
    let devices = Devices::of("nvidia metax");
    devices.run(&devices.job(program)).assert_success();
}
