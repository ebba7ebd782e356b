//! Tests of the transport from a rank to itself, so that the test controls both ends.

use iccl_core::settings::Env;

use super::*;
use crate::SharedAllocation;

const LANE: Lane = Lane::Collective;
const LEN: usize = 4 * MIN_ZCOPY_BYTES;

fn transport() -> ShmTransport {
    let settings = Settings::read(&Env::of(&[])).unwrap();
    ShmTransport::new(None, Arc::new(Peers::of_one_node(1)), &settings).unwrap()
}

fn header() -> Header {
    Header { len: LEN as u32, ..Header::zeroed() }
}

#[test]
fn a_fetched_payload_does_not_change_when_its_sender_cancels() {
    let mut transport = transport();
    let memory = SharedAllocation::new(LEN).unwrap();
    // SAFETY: the allocation has `LEN` bytes, which change only after the send is cancelled.
    unsafe {
        memory.as_ptr().write_bytes(1, LEN);
        let payload = slice::from_raw_parts(memory.as_ptr(), LEN);
        assert!(transport.send_zcopy(LANE, &[0], &header(), payload).unwrap());
    }
    assert!(transport.fetch(LANE, 0).unwrap() && transport.zcopy_payload(LANE, 0).is_some());
    let payload = transport.payload(LANE, 0);
    transport.local_peers[0].channels[LANE as usize].outgoing.cancel();
    // SAFETY: the allocation has `LEN` bytes, and the send has been cancelled.
    unsafe { memory.as_ptr().write_bytes(2, LEN) };
    assert!(std::hint::black_box(payload) == [1; LEN]);
    assert!(transport.zcopy_payload(LANE, 0).unwrap().to_vec() == [2; LEN]);
    assert!(transport.release(LANE, 0).is_err());
}

/// Sends `len` times the byte `value`.
fn send(transport: &mut ShmTransport, lane: Lane, value: u8, len: usize) {
    let header = Header { len: len as u32, ..Header::zeroed() };
    assert!(transport.send(lane, &[0], &header, &vec![value; len]).unwrap());
}

/// Checks and releases what [`send`] has sent, and returns where it was.
fn receive(transport: &mut ShmTransport, lane: Lane, value: u8, len: usize) -> *const u8 {
    assert!(transport.fetch(lane, 0).unwrap() && transport.payload(lane, 0) == vec![value; len]);
    let start = transport.payload(lane, 0).as_ptr();
    transport.release(lane, 0).unwrap();
    start
}

/// More payloads of [`LEN`] bytes than a rank has handoff buffers for.
const PAYLOADS: u8 = 12;

#[test]
fn trimming_frees_only_what_has_been_read() {
    for lane in [Lane::Collective, Lane::PointToPoint] {
        let mut transport = transport();
        (1..=PAYLOADS).for_each(|value| send(&mut transport, lane, value, LEN));
        transport.trim();
        let starts =
            Vec::from_iter((1..=PAYLOADS).map(|it| receive(&mut transport, lane, it, LEN)));
        transport.trim();
        for start in starts {
            // SAFETY: the transport keeps its payloads' space mapped, and nobody is writing it.
            assert_eq!(unsafe { start.add(LEN / 2).read_volatile() }, 0);
        }
    }
}

#[test]
fn a_payload_is_sent_from_the_buffer_that_last_held_one_of_its_length() {
    let (mut transport, lens) = (transport(), [LEN, LEN / 4, LEN / 2, 4 * LEN, 200]);
    let mut exchange = |lane| {
        (1..).zip(lens).for_each(|(value, len)| send(&mut transport, lane, value, len));
        Vec::from_iter(
            (1..).zip(lens).map(|(value, len)| receive(&mut transport, lane, value, len)),
        )
    };
    assert_eq!(exchange(Lane::Collective), exchange(Lane::PointToPoint));
}

#[test]
fn overtaking_messages_leave_a_collective_its_room() {
    for len in [0, 4 << 10, 64 << 10, 256 << 10] {
        let mut transport = transport();
        let payload = vec![0; credits::BYTES];
        let header = |len| Header { len: len as u32, ..Header::zeroed() };
        transport.begin_collective();
        let overtake = |_: &usize| {
            transport.send_overtaking(&[0], &header(len), &payload[..len], Workers::NONE)
        };
        assert!((0..credits::MESSAGES).take_while(overtake).count() > 0);
        transport.begin_collective();
        let len = credits::BYTES / RESERVED_MESSAGES;
        for _ in 0..RESERVED_MESSAGES {
            assert!(transport.send(LANE, &[0], &header(len), &payload[..len]).unwrap());
        }
    }
}
