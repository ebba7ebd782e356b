//! A rank that makes random calls until its communicator fails.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, thread};

use comm::{Communicator, Config, DataType, DeviceBuffer, Error, HostBuffer};
use fastrand::Rng;
use iccl_tests::probe;
use rustix::process::Signal;

use crate::call::{Call, MAX_ELEMENTS};

/// Makes the rank abort its communicator, from another thread.
pub(crate) const ABORT: Signal = Signal::USR1;
/// Makes the rank pass a different data type than its peers from then on.
pub(crate) const DIFFER: Signal = Signal::USR2;

/// The maximum number of calls that are enqueued before the first is read.
const MAX_QUEUED: usize = 3;

static SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: libc::c_int) {
    SIGNAL.store(signal, Relaxed);
}

/// Without `is_real`, this also checks that the communicator leaves nothing open. A vendor's real
/// library keeps some of its threads and files.
pub(crate) fn run(seed: u64, is_real: bool) {
    for signal in [ABORT, DIFFER] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal.as_raw(), note as *const () as libc::sighandler_t) };
    }
    let mut buffers = [(); MAX_QUEUED].map(|()| {
        ([(); 2].map(|()| HostBuffer::zeroed(MAX_ELEMENTS).expect("memory")), vec![0; MAX_ELEMENTS])
    });
    if is_real {
        return report(&Communicator::world().expect("a world"), seed, &mut buffers);
    }
    let long_timeout = Config::new().timeout(Duration::from_secs(60));
    // A runtime keeps the threads that its first use starts.
    let first = long_timeout.world().expect("a world");
    let mut one = DeviceBuffer::<u8>::zeroed(first.device(), 1).expect("memory");
    first.broadcast_in_place(&mut one, 0).expect("a broadcast");
    first.all_reduce_in_place(&mut one, comm::ReduceOp::Sum).expect("a sum");
    drop((one, first));
    thread::sleep(Duration::from_millis(50));
    let before = probe::Holdings::now();
    let with_long_timeout = long_timeout.world().expect("a world");
    with_long_timeout.barrier().expect("a barrier");
    let world = Communicator::world().expect("a world");
    drop(with_long_timeout);
    report(&world, seed, &mut buffers);
    // libfabric's `tcp` never closes a connection that it has not accepted by the time it is closed.
    let unaccepted =
        if env::var_os("FI_PROVIDER").is_some_and(|it| it == "tcp") { world.size() - 1 } else { 0 };
    // The owner of CUDA IPC memory must keep it, with its table, while a stopped peer has it mapped.
    let owns_ipc_memory =
        world.rank() == 0 && world.device_path().is_some_and(|path| path.starts_with("ipc"));
    drop(world);
    before.assert_regained(unaccepted + usize::from(owns_ipc_memory));
}

/// Two buffers that peers can read without a copy, and an input that they cannot.
type Buffers = ([HostBuffer<u32>; 2], Vec<u32>);

fn report(world: &Communicator, seed: u64, buffers: &mut [Buffers]) {
    println!("path: {}\nrunning", world.device_path().unwrap_or("none"));
    let error = thread::scope(|scope| {
        let calls = scope.spawn(|| until_failure(world, seed, buffers));
        while !calls.is_finished() {
            if SIGNAL.load(Relaxed) == ABORT.as_raw() {
                world.abort();
            }
            thread::sleep(Duration::from_millis(2));
        }
        calls.join().expect("every output is right or poisoned")
    });
    println!("{error}; culprit {}", error.culprit().map_or("unknown".into(), |it| it.to_string()));
}

fn until_failure(world: &Communicator, seed: u64, buffers: &mut [Buffers]) -> Error {
    let mut rng = Rng::with_seed(seed);
    loop {
        let mut calls = Vec::new();
        for ([shared, output], private) in &mut buffers[..rng.usize(1..=MAX_QUEUED)] {
            let input: &mut [u32] = if rng.bool() { shared } else { private };
            calls.push(Call::new(world, [input, output], &mut rng));
        }
        let differs = SIGNAL.load(Relaxed) == DIFFER.as_raw();
        // Every vendor's library sums `i32`, which has the same bits here as `u32`.
        let dtype = if differs { DataType::F32 } else { DataType::I32 };
        let outcomes = Vec::from_iter(calls.iter_mut().map(|call| call.issue(world, dtype)));
        let read =
            |(call, outcome): (&Call<'_>, &comm::Result<()>)| call.is_poisoned(outcome.is_err());
        let poisoned = calls.iter().zip(&outcomes).filter(|&it| read(it)).count();
        if poisoned > 0 {
            let errors = outcomes.iter().filter(|it| it.is_err()).count();
            println!("{poisoned} poisoned, and {errors} returned an error");
            return world.status().expect_err("a poisoned output has an error");
        }
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            return error;
        }
    }
}
