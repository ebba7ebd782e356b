//! Receives of any tag or of a shorter message, beside messages that streams wait for.

use comm::{Communicator, DeviceBuffer, op};
use iccl_tests::as_rank;
use iccl_tests::devices::Devices;

use crate::unordered::pattern;

/// Enough for a staged message to travel in chunks, which have tags of the library's own.
const COUNT: usize = (3 << 18) + 3;

#[test]
fn any_tag_matches_neither_a_chunk_nor_the_message_of_an_earlier_receive() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let (peer, data) = (1 - comm.rank(), pattern(1, COUNT));
        let buffer = |data: &[u32]| DeviceBuffer::from_slice(comm.device(), data).unwrap();
        if comm.rank() == 0 {
            let input = buffer(&data);
            comm.send(&input, peer, 4).and_then(|()| comm.synchronize()).unwrap();
            comm.send(&[7_u8], peer, 1).unwrap();
        } else {
            let mut output = buffer(&vec![0; COUNT]);
            comm.recv(&mut output, peer, 4).unwrap();
            assert!(comm.try_probe(None, None).unwrap().is_none_or(|it| it.tag == 1));
            let (message, envelope) = comm.recv_vec::<u8>(None, None).unwrap();
            assert_eq!((message, envelope.tag), (vec![7], 1));
            comm.synchronize().unwrap();
            assert!(output.to_vec().unwrap() == data);
        }

        // Each rank's group has a staged send, and a receive that gets a shorter message.
        let (input, mut output) = (buffer(&data), buffer(&vec![9; COUNT + 2]));
        if comm.device_path().unwrap().starts_with("vendor") {
            let error = comm.recv_up_to(&mut output, peer, 0).unwrap_err();
            assert_eq!(error.argument(), Some("tag"), "{error}");
        }
        let mut group = comm.group();
        group.add(op::send(&input, peer, 5)).unwrap();
        group.add(op::recv_up_to(&mut output, peer, 5)).unwrap();
        assert_eq!(group.run().unwrap().envelopes()[0].len, COUNT);
        assert!(output.to_vec().unwrap() == [&data[..], &[9, 9]].concat());
        println!("path: {}", comm.device_path().unwrap());
    });
    for (path, ranks) in [("vendor", "nvidia nvidia"), ("staged", "nvidia metax")] {
        let devices = Devices::of(ranks);
        let outcome = devices.run(&devices.job(&program));
        outcome.assert_success().assert_printed(0, &format!("path: {path}"));
    }
}
