//! Windows and one-sided operations, on real processes.

mod bad_input;
mod fabric;
mod faults;

use iccl_tests::{Job, Rig, as_rank, on_every_rig, rma};

fn guarantees_hold(rig: &Rig) {
    let program = as_rank(|| rma::check_all(&comm::Communicator::world().unwrap()));
    for size in [if matches!(rig, Rig::Hosts(_)) { 3 } else { 1 }, 4] {
        rig.start(&Job::new(size, &program)).wait().assert_success();
    }
}

on_every_rig!(guarantees_hold);

#[test]
fn guarantees_hold_between_threads() {
    std::thread::scope(|scope| {
        for comm in comm::Communicator::threads(3).unwrap() {
            scope.spawn(move || rma::check_all(&comm));
        }
    });
}
