//! Runs a closure on each rank, and checks what every test needs checked.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use comm::{Communicator, Config, Error, ErrorKind, ReduceOp, op};

/// Only a hang should reach this, however loaded the machine is.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Elements of four bytes that no transport buffers, so that a send of them needs its receive.
pub(crate) const LARGE: usize = 1 << 20;

/// The tag of [`assert_in_step`]'s messages. A stray message with this tag upsets it.
pub(crate) const TAG: u32 = 0;

pub(crate) fn ranks<const SIZE: usize>() -> [Communicator; SIZE] {
    Config::new().timeout(PATIENCE).threads(SIZE).unwrap().try_into().unwrap()
}

/// Runs `program` on a thread per rank. No rank leaves before all have finished.
pub(crate) fn on_ranks(size: usize, program: impl Fn(&Communicator) + Sync) {
    on_each(&Config::new().timeout(PATIENCE).threads(size).unwrap(), program);
}

pub(crate) fn on_each(ranks: &[Communicator], program: impl Fn(&Communicator) + Sync) {
    /// Frees the other ranks when an assertion fails on this one.
    struct AbortOnPanic<'a>(&'a Communicator);
    impl Drop for AbortOnPanic<'_> {
        fn drop(&mut self) {
            if thread::panicking() {
                self.0.abort();
            }
        }
    }
    thread::scope(|scope| {
        for comm in ranks {
            scope.spawn(|| {
                let _guard = AbortOnPanic(comm);
                program(comm);
            });
        }
    });
}

/// A collective that shows that all ranks are at the same call, and that no message is left over.
#[track_caller]
pub(crate) fn assert_in_step(comm: &Communicator) {
    let (rank, size) = (comm.rank(), comm.size());
    let mut members = [1_u64 << rank; 7];
    comm.all_reduce_in_place(&mut members, ReduceOp::Sum).unwrap();
    assert_eq!(members, [(1 << size) - 1; 7]);

    let mut greetings = vec![[0_i16; 5]; size];
    let mut group = comm.group();
    for (peer, greeting) in greetings.iter_mut().enumerate() {
        group.add(op::send([rank as i16 + 100; 5], peer, TAG)).unwrap();
        group.add(op::recv(greeting, peer, TAG)).unwrap();
    }
    group.run().unwrap();
    assert_eq!(greetings, (100..).take(size).map(|peer| [peer; 5]).collect::<Vec<_>>());
    comm.status().unwrap();
}

/// Runs `mistakes` on each of three ranks in turn, while the other two make no call.
///
/// So a rejected call that had sent anything, or had taken a place in the sequence, would put the
/// ranks out of step.
pub(crate) fn on_one_rank_at_a_time(mistakes: impl Fn(&Communicator) + Sync) {
    on_ranks(3, |comm| {
        for culprit in 0..comm.size() {
            if comm.rank() == culprit {
                mistakes(comm);
            }
            assert_in_step(comm);
        }
    });
}

/// Asserts that `argument` was rejected, in a message that has its name and each of `values`.
#[track_caller]
pub(crate) fn assert_rejected<T: Debug>(
    outcome: Result<T, impl Into<Error>>,
    argument: &str,
    values: &[&str],
) {
    let error: Error = outcome.map_err(Into::into).unwrap_err();
    let text = error.to_string();
    assert_eq!(
        (error.kind(), error.argument()),
        (ErrorKind::InvalidArgument, Some(argument)),
        "{text}"
    );
    assert!(text.starts_with(&format!("`{argument}` ")), "{text}");
    let words: Vec<_> = text.split([' ', ',']).collect();
    assert!(values.iter().all(|value| words.contains(value)), "{values:?} are not all in: {text}");
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}
