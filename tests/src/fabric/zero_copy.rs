//! Programs for two ranks that check libfabric's zero-copy path on any provider, and what their
//! counters must show.

use std::sync::mpsc;
use std::{ptr, slice, thread};

use comm::rma::{Context, Window};
use comm::{Communicator, ErrorKind, HostBuffer, ReduceOp};

use super::Counters;
use crate::Outcome;

const MIB: usize = 1 << 20;

/// No [`pattern`] has this byte.
const FOREIGN: u8 = 255;

/// The world, with its counters logged if `INFINICCL_LOG` asks for that.
pub fn world() -> Communicator {
    comm::init_logging().unwrap();
    Communicator::world().unwrap()
}

/// Bytes in which a misplaced chunk shows.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes.chunks_mut(1000).enumerate().for_each(|(run, it)| it.fill(((seed + run) % 251) as u8));
    bytes
}

/// All-gathers a pattern in place, and checks the result.
pub fn all_gather(comm: &Communicator, buffer: &mut [u8], seed: usize) {
    let (expected, block) = (pattern(seed, buffer.len()), buffer.len() / comm.size());
    let own = comm.rank() * block..(comm.rank() + 1) * block;
    buffer[own.clone()].copy_from_slice(&expected[own]);
    comm.all_gather_in_place(buffer).unwrap();
    assert!(*buffer == *expected);
}

/// The program for [`assert_few_copies`].
pub fn all_gather_64_mib() {
    all_gather(&world(), &mut vec![FOREIGN; 64 * MIB], 0);
}

/// Checks that [`all_gather_64_mib`] copied under 5% of its bytes, even if libfabric copied every
/// packet, and that it did not register each chunk.
pub fn assert_few_copies(outcome: &Outcome) {
    for counters in [0, 1].map(|rank| Counters::of(outcome.assert_success(), rank)) {
        println!("{counters:?}");
        assert_eq!(counters.get("zero_copy"), 64 * MIB);
        assert!(counters.get("copied") + counters.get("in_packets") < 64 * MIB / 20);
        assert!(counters.get("registrations") < 32);
    }
}

/// Pages that are mapped with direct system calls, which no registration cache can intercept.
struct Mapping(*mut u8, usize);

impl Mapping {
    fn new(len: usize) -> Self {
        Self(Self::map(ptr::null_mut(), len, 0), len)
    }

    fn map(address: *mut u8, len: usize, flags: i32) -> *mut u8 {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags);
        // SAFETY: the pages are new, or replace those of a `Mapping` that is borrowed mutably.
        let start =
            unsafe { libc::syscall(libc::SYS_mmap, address, len, access, flags, -1, 0_u64) };
        assert_ne!(start, -1);
        ptr::with_exposed_provenance_mut(start as usize)
    }

    /// Puts new pages at the same address.
    fn replace(&mut self) -> &mut [u8] {
        // SAFETY: the pages have just been mapped, and are never unmapped.
        unsafe { slice::from_raw_parts_mut(Self::map(self.0, self.1, libc::MAP_FIXED), self.1) }
    }

    fn into_read_only(self) -> &'static [u8] {
        // SAFETY: the pages are never unmapped, and nothing refers to them but the result.
        unsafe {
            assert_eq!(libc::mprotect(self.0.cast(), self.1, libc::PROT_READ), 0);
            slice::from_raw_parts(self.0, self.1)
        }
    }
}

/// Sends a message of two fragments and a broadcast from read-only memory.
pub fn send_from_read_only_memory() {
    let (comm, expected) = (world(), pattern(1, 5 * MIB));
    let mut mapping = Mapping::new(expected.len());
    mapping.replace().copy_from_slice(&expected);
    let (input, mut output) = (mapping.into_read_only(), vec![FOREIGN; expected.len()]);
    if comm.rank() == 0 {
        comm.send(input, 1, 0).unwrap();
    } else {
        comm.recv(&mut output, 0, 0).unwrap();
        assert!(output == expected);
        output.fill(FOREIGN);
    }
    comm.broadcast(input, &mut output, 0).unwrap();
    assert!(output == expected);
}

/// Uses the same addresses again after their pages have been replaced.
pub fn remap_between_calls() {
    let (comm, mut mapping) = (world(), Mapping::new(MIB));
    for seed in 0..3 {
        all_gather(&comm, mapping.replace(), seed);
        all_gather(&comm, &mut HostBuffer::zeroed(MIB).unwrap(), seed + 10);
    }
}

/// Moves large data in every way, after `limit` has made registrations fail.
pub fn move_data_under_a_limit(limit: impl FnOnce(&Communicator)) {
    let (comm, expected) = (world(), pattern(2, MIB));
    let (window, context) = (Window::new(&comm, MIB).unwrap(), Context::new(&comm).unwrap());
    // A provider needs registered memory for each connection, so make those first.
    let there = window.at(1 - comm.rank(), 0);
    context.put(&[0_u8], there).and_then(|()| context.quiet()).unwrap();
    comm.barrier().unwrap();
    limit(&comm);

    all_gather(&comm, &mut vec![FOREIGN; 2 * MIB], 3);
    let mut sums = vec![comm.rank() as u64 + 1; MIB / 8];
    comm.all_reduce_in_place(&mut sums, ReduceOp::Sum).unwrap();
    assert!(sums == vec![3; MIB / 8]);
    for (sender, len) in [(0, MIB), (1, MIB), (0, 100_000), (1, 100_000)] {
        if comm.rank() == sender {
            comm.send(&expected[..len], 1 - sender, 0).unwrap();
        } else {
            let mut message = vec![FOREIGN; len];
            comm.recv(&mut message, sender, 0).unwrap();
            assert!(message == expected[..len]);
        }
    }
    let mut fetched = vec![FOREIGN; MIB];
    context.put(&expected, there).and_then(|()| context.quiet()).unwrap();
    context.get(there, &mut fetched).unwrap();
    assert!(fetched == expected);
    comm.barrier().unwrap();
}

/// Aborts a series of broadcasts, once at the root and once at the receiver. Both then overwrite
/// their buffers, which must neither reach a call that succeeds nor be overwritten in turn.
pub fn abort_in_mid_transfer() {
    let (aside, expected) = (world(), pattern(4, 2 * MIB));
    for aborter in [0, 1] {
        let (comm, mut buffer) = (&world(), expected.clone());
        let (finished, calls) = mpsc::channel();
        let error = thread::scope(|scope| {
            if comm.rank() == aborter {
                scope.spawn(move || calls.iter().nth(1).map(|()| comm.abort()));
            }
            loop {
                if let Err(error) = comm.broadcast_in_place(&mut buffer, 0) {
                    buffer.fill(FOREIGN);
                    drop(finished);
                    break error;
                }
                assert!(buffer == expected);
                _ = finished.send(());
            }
        });
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Aborted, Some(aborter)), "{error}");
        all_gather(&aside, &mut vec![FOREIGN; MIB], 5);
        assert!(buffer == vec![FOREIGN; buffer.len()]);
    }
}

/// The ranks broadcast the same number of bytes with different types, and none of them may arrive.
pub fn differ_in_type() {
    let comm = world();
    let error = if comm.rank() == 0 {
        comm.broadcast_in_place(&mut vec![1_i8; MIB], 0).and_then(|()| comm.barrier())
    } else {
        let mut buffer = vec![FOREIGN; MIB];
        let error = comm.broadcast_in_place(&mut buffer, 0);
        assert!(buffer == vec![FOREIGN; MIB]);
        error
    };
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Mismatch);
}
