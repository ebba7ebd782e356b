//! A link from a rank to itself, with both ends in the test's hands.

use iccl_core::settings::Env;

use super::*;
use crate::Allocation;

const LANE: Lane = Lane::Collective;
const LEN: usize = 4 * LEAST_LOAN_BYTES;

fn link() -> ShmLink {
    let settings = Settings::read(&Env::of(&[])).unwrap();
    ShmLink::new(None, Arc::new(Roster::of_one_host(1)), &settings).unwrap()
}

fn header() -> Header {
    Header { len: LEN as u32, ..Header::zeroed() }
}

#[test]
fn a_borrowed_slice_does_not_change_when_its_sender_takes_the_memory_back() {
    let (mut link, memory) = (link(), Allocation::new(LEN).unwrap());
    // SAFETY: the allocation has `LEN` bytes, which change only after the loan is revoked.
    unsafe {
        memory.as_ptr().write_bytes(1, LEN);
        let payload = slice::from_raw_parts(memory.as_ptr(), LEN);
        assert!(link.lend(LANE, &[0], &header(), payload).unwrap());
    }
    assert!(link.fetch(LANE, 0).unwrap() && link.lent(LANE, 0).is_some());
    let payload = link.payload(LANE, 0);
    link.neighbours[0].channels[LANE as usize].outgoing.revoke();
    // SAFETY: as above.
    unsafe { memory.as_ptr().write_bytes(2, LEN) };
    assert!(std::hint::black_box(payload) == [1; LEN]);
    assert!(link.lent(LANE, 0).unwrap().to_vec() == [2; LEN]);
    assert!(link.release(LANE, 0).is_err());
}

#[test]
fn trimming_frees_only_what_has_been_read() {
    for lane in [Lane::Collective, Lane::PointToPoint] {
        let mut link = link();
        assert!(link.send(lane, &[0], &header(), &[1; LEN]).unwrap());
        link.trim();
        assert!(link.fetch(lane, 0).unwrap() && link.payload(lane, 0) == [1; LEN]);
        let middle = link.payload(lane, 0)[LEN / 2..].as_ptr();
        link.release(lane, 0).unwrap();
        link.trim();
        // SAFETY: the link keeps its arenas mapped, and nobody is writing them.
        assert_eq!(unsafe { middle.read_volatile() }, 0);
    }
}
