//! Probes, and the receives that accept any tag or several lengths.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use comm::{DataType, Envelope, ErrorKind, op};

use crate::harness::{
    LARGE, assert_in_step, assert_rejected, on_one_rank_at_a_time, on_ranks, ranks, wait_until,
};

fn fields(envelope: Envelope) -> (usize, u32, usize) {
    (envelope.sender, envelope.tag, envelope.len)
}

#[test]
fn a_probe_describes_a_message_and_leaves_it_for_its_receive() {
    let [receiver, sender] = ranks();
    for len in [0, 3, 20_000, LARGE] {
        assert_eq!(receiver.try_probe(None, None).unwrap(), None);
        let send = sender.start(op::send(vec![1.5_f32; len], 0, u32::MAX)).unwrap();
        let envelope = receiver.probe(None, None).unwrap();
        assert_eq!((fields(envelope), envelope.dtype), ((1, u32::MAX, len), DataType::F32));
        assert_eq!(receiver.probe(1, u32::MAX).unwrap(), envelope);
        assert_eq!(receiver.try_probe(1, None).unwrap(), Some(envelope));
        assert_eq!(receiver.try_probe(0, None).unwrap(), None);
        assert_eq!(receiver.try_probe(None, 0).unwrap(), None);
        let mut output = vec![0.0_f32; envelope.len];
        receiver.recv(&mut output, envelope.sender, envelope.tag).unwrap();
        assert!(output == send.wait().unwrap());
    }
}

#[test]
fn a_probe_looks_past_other_tags_and_past_what_a_posted_receive_takes() {
    let [receiver, sender] = ranks();
    let probe = receiver.start(op::probe(1, 5)).unwrap();
    let posted = receiver.start(op::recv([0_u8; 1], 1, 5)).unwrap();
    for (len, tag) in [(1, 4), (1, 5), (2, 5), (3, 6)] {
        sender.send(&vec![7_u8; len], 0, tag).unwrap();
    }
    assert_eq!(fields(probe.wait_with_receipt().unwrap().1.envelopes()[0]), (1, 5, 2));
    assert_eq!(posted.wait().unwrap(), [7]);
    assert_eq!(receiver.try_probe(None, 6).unwrap().map(fields), Some((1, 6, 3)));
    assert_eq!(receiver.try_probe(None, None).unwrap().map(fields), Some((1, 4, 1)));
}

#[test]
fn probes_of_any_rank_do_not_starve_a_sender() {
    let [receiver, busy, other] = ranks();
    for is_blocking in [true, false] {
        (0..8).for_each(|_| busy.send(&[0_u8], 0, 0).unwrap());
        other.send(&[0_u8], 0, 0).unwrap();
        let senders = [(); 9].map(|()| {
            let envelope = match is_blocking {
                true => receiver.probe(None, None).unwrap(),
                false => receiver.try_probe(None, None).unwrap().unwrap(),
            };
            receiver.recv(&mut [0_u8], envelope.sender, envelope.tag).unwrap();
            envelope.sender
        });
        assert!(senders[..2].contains(&2), "{senders:?}");
    }
}

#[test]
fn a_shorter_message_leaves_the_rest_of_its_buffer_alone() {
    let [receiver, sender] = ranks();
    for (len, capacity) in [(0, 0), (0, 4), (4, 4), (3, LARGE), (LARGE - 1, LARGE)] {
        let send = sender.start(op::send(vec![1_u32; len], 0, 9)).unwrap();
        let mut output = vec![2_u32; capacity];
        assert_eq!(fields(receiver.recv_up_to(&mut output, 1, 9).unwrap()), (1, 9, len));
        assert!(output[..len] == send.wait().unwrap());
        assert!(output[len..] == vec![2; capacity - len]);
    }
}

/// There are more receives and more messages than the queues scan without their index.
#[test]
fn strict_and_wildcard_receives_match_in_the_order_of_posting_and_of_sending() {
    const COUNT: usize = 60;
    let [receiver, sender] = ranks();
    let tag_of = |number: usize| 6 - (number * 3 % 7) as u32;
    let send_all = || (0..COUNT).for_each(|it| sender.send(&[it as u32], 0, tag_of(it)).unwrap());
    let post = |number: usize| {
        let (output, tag) = (vec![u32::MAX], tag_of(number));
        let call = match number % 6 {
            0 => op::recv(output, 1, tag),
            1 => op::recv_up_to(output, None, None),
            2 => op::recv_any(output, tag),
            3 => op::recv_vec(output, 1, None),
            4 => op::recv_up_to(output, 1, tag),
            _ => op::recv_vec(output, None, tag),
        };
        receiver.start(call).unwrap()
    };
    for is_sent_first in [true, false] {
        if is_sent_first {
            // The sender needs the receiver to read, which a probe for another tag does.
            let last = receiver.start(op::probe(1, 7)).unwrap();
            send_all();
            sender.send(&[0_u8], 0, 7).unwrap();
            last.wait().unwrap();
            receiver.recv(&mut [0_u8], 1, 7).unwrap();
        }
        let requests = Vec::from_iter((0..COUNT).map(post));
        if !is_sent_first {
            send_all();
        }
        for (number, request) in requests.into_iter().enumerate() {
            assert_eq!(request.wait().unwrap(), [number as u32]);
        }
    }
}

#[test]
fn a_group_returns_the_envelopes_in_the_order_of_its_calls() {
    on_ranks(2, |comm| {
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        let (mut strict, mut some, mut any) = ([0_u8], [0_u8; 8], vec![9_u16; 100]);
        let mut group = comm.group();
        group.add(op::recv_vec(&mut any, None, 3)).unwrap();
        group.add(op::recv(&mut strict, peer, 1)).unwrap();
        group.add(op::recv_up_to(&mut some, peer, None)).unwrap();
        group.add(op::send([1_u8], peer, 1)).unwrap();
        group.add(op::send([2_u8; 2], peer, 2)).unwrap();
        group.add(op::send([3_u16; 3], rank, 3)).unwrap();
        let receipt = group.run().unwrap();
        let envelopes = Vec::from_iter(receipt.envelopes().iter().copied().map(fields));
        assert_eq!(envelopes, [(rank, 3, 3), (peer, 2, 2)]);
        assert_eq!(receipt.senders(), [rank, peer]);
        assert_eq!((strict, some, any), ([1], [2, 2, 0, 0, 0, 0, 0, 0], vec![3; 3]));
        comm.barrier().unwrap();
        assert_in_step(comm);
    });
}

#[test]
fn threads_that_compete_for_messages_of_unknown_length_get_each_once() {
    const EACH: usize = 10;
    let [receiver, sender] = ranks();
    let len_of = |tag: u32| if tag % 8 == 3 { 100_000 } else { tag as usize };
    let tags = Mutex::new(Vec::new());
    let receive = || {
        for _ in 0..EACH {
            let (message, envelope) = receiver.recv_vec::<u32>(None, None).unwrap();
            assert!(message == vec![envelope.tag; len_of(envelope.tag)]);
            tags.lock().unwrap().push(envelope.tag);
        }
    };
    let all = Vec::from_iter(0..3 * EACH as u32);
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(receive));
        all.iter().for_each(|&tag| sender.send(&vec![tag; len_of(tag)], 0, tag).unwrap());
    });
    let mut tags = tags.into_inner().unwrap();
    tags.sort_unstable();
    assert_eq!(tags, all);
}

#[test]
fn a_message_that_is_too_long_or_has_another_type_is_an_error_and_writes_nothing() {
    let [receiver, sender] = ranks();
    sender.send(&[1_u8; 5], 0, 3).unwrap();
    let mut output = [0_u8; 4];
    let error = receiver.recv_up_to(&mut output, None, None).unwrap_err();
    assert_eq!((error.kind(), error.culprit(), output), (ErrorKind::Mismatch, Some(1), [0; 4]));
    let cause =
        "send(5 x u8, tag 3), which is longer than the buffer of recv_up_to(4 x u8, any tag)";
    assert!(error.to_string().contains(cause), "{error}");
    assert_eq!(sender.try_probe(None, None).unwrap_err().kind(), ErrorKind::Mismatch);

    let [receiver, sender] = ranks();
    sender.send(&[1_i32], 0, 3).unwrap();
    let error = receiver.recv_vec::<f32>(1, 3).unwrap_err();
    let cause = "called recv_vec(f32, tag 3), but rank 1 called send(1 x i32, tag 3)";
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn a_receive_that_times_out_mentions_what_is_waiting() {
    let [receiver, peer, other] = ranks();
    [4, 6].into_iter().for_each(|tag| peer.send(&[0_u8; 2], 0, tag).unwrap());
    other.send(&[0_i16], 0, 5).unwrap();
    let call = op::recv([0_u8], 1, 5).timeout(Duration::from_millis(50));
    let error = receiver.run(call).unwrap_err();
    assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)));
    let facts = "2 messages are waiting under another tag, such as send(2 x u8, tag 4) from rank 1; \
                 a message is waiting from another rank: send(1 x i16, tag 5) from rank 2;";
    assert!(error.to_string().contains(facts), "{error}");
}

#[test]
fn a_probe_times_out_and_needs_its_peer() {
    let [receiver, _peer] = ranks();
    let error = receiver.run(op::probe(1, None).timeout(Duration::from_millis(50))).unwrap_err();
    assert_eq!((error.kind(), error.culprit()), (ErrorKind::Timeout, Some(1)));
    assert!(error.to_string().contains("in probe(any tag)"), "{error}");

    let [receiver, peer] = ranks();
    peer.send(&[0_u8], 0, 1).unwrap();
    drop(peer);
    wait_until(|| receiver.try_probe(1, 1).unwrap().is_some());
    assert_eq!(receiver.try_probe(1, 2).unwrap(), None);
    let error = receiver.probe(1, 2).unwrap_err();
    assert_eq!((error.kind(), error.culprit()), (ErrorKind::PeerLost, Some(1)));
}

#[test]
fn a_peer_that_does_not_exist_is_rejected() {
    on_one_rank_at_a_time(|comm| {
        assert_rejected(comm.probe(3, None), "peer", &["3"]);
        assert_rejected(comm.try_probe(3, None), "peer", &["3"]);
        assert_rejected(comm.recv_vec::<u8>(3, None), "peer", &["3"]);
        assert_rejected(comm.recv_up_to(&mut [0_u8], 3, 0), "peer", &["3"]);
    });
}
