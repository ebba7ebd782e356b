//! Forks, exits and closes, which must harm no other process.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;
use std::{process, thread};

use comm::rma::{Atomic, Context, Window};
use comm::{ReduceOp, op};
use iccl_tests::command::output_of;
use iccl_tests::{Guests, probe};

use crate::world;

/// Forks while a registered buffer is in use. The child changes it, unmaps memory and exits.
pub(crate) fn fork() {
    let comm = world();
    let mut words = vec![0_u32; 1 << 18];
    for round in 1..=3 {
        let message = vec![round; 1 << 18];
        let pending = match comm.rank() {
            0 => comm.start(op::send(message, 1, 0)),
            _ => comm.start(op::recv(vec![0; 1 << 18], 0, 0)),
        };
        // SAFETY: the child uses only the allocator, which glibc keeps usable, and this library.
        let child = unsafe { libc::fork() };
        words.fill(round);
        if child == 0 {
            drop(words);
            process::exit(comm.barrier().is_ok().into());
        }
        comm.all_reduce_in_place(&mut words, ReduceOp::Sum).unwrap();
        assert!(words.iter().all(|&sum| sum == 2 * round));
        assert!(pending.unwrap().wait().unwrap().iter().all(|&word| word == round));
        let mut status = -1;
        // SAFETY: `status` is writable, and the job's limit ends the wait.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
    }
    probe::exercise(&comm);
}

/// Rank 0 ends as soon as its sends have returned, without even its exit handlers.
pub(crate) fn exit_at_once() {
    let (comm, lengths) = (world(), [1, 20_000, 100_000, 200_000]);
    if comm.rank() == 0 {
        lengths.iter().for_each(|&len| comm.send(&vec![7_u8; len], 1, 0).unwrap());
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) };
    }
    // By then the sender has usually gone, and its connection with it.
    thread::sleep(Duration::from_secs(2));
    for len in lengths {
        let mut message = vec![0_u8; len];
        comm.recv(&mut message, 0, 0).unwrap();
        assert!(message.iter().all(|&byte| byte == 7));
    }
}

/// Rank 0 closes its endpoints while rank 1 floods them, first with messages and then with atomics.
pub(crate) fn close_while_receiving() {
    for with_atomics in [false, true] {
        let comm = world();
        let window = with_atomics.then(|| Window::new(&comm, 8).unwrap());
        if comm.rank() == 0 {
            (0..50).for_each(|_| comm.recv(&mut [0_u8], 1, 0).unwrap());
            comm.abort();
            continue;
        }
        let context = with_atomics.then(|| Context::new(&comm).unwrap());
        let step = || {
            if let (Some(context), Some(window)) = (&context, &window) {
                context.update(window.at(0, 0), Atomic::Add(1_u64))?;
            }
            comm.send(&[1_u8], 0, 0)
        };
        let error = std::iter::repeat_with(step).find_map(Result::err).unwrap();
        assert_eq!(error.culprit(), Some(0), "{error}");
    }
}

/// If this fails, libfabric has been mended, and that version needs no shared receive queue.
pub(crate) fn libfabric_alone_crashes_without_our_parameters(guests: &Guests) {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = directory.path().join("close_crash");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs/close_crash.c");
    let built = output_of(Command::new("cc").args([source, "-lfabric", "-o"]).arg(&program));
    assert!(built.status.success(), "{built:?}");
    for (shares_receives, signal, last_line) in
        [("0", Some(libc::SIGSEGV), "closing\n"), ("1", None, "closed\n")]
    {
        let mut command = guests.command(0, &program);
        command.env("FI_UNIVERSE_SIZE", "8").env("FI_OFI_RXM_MSG_RX_SIZE", "128");
        // One of Debian's providers would turn the signal into an exit status.
        command.env("IPATH_NO_BACKTRACE", "1");
        let ended = output_of(command.env("FI_OFI_RXM_USE_SRX", shares_receives));
        assert_eq!(ended.status.signal(), signal, "{ended:?}");
        assert!(ended.stdout.ends_with(last_line.as_bytes()), "{ended:?}");
    }
}
