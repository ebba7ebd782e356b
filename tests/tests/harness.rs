//! The other tests mean something only if the harness notices what goes wrong.

use std::panic::catch_unwind;
use std::time::Duration;
use std::{fs, thread};

use comm::{Communicator, ReduceOp};
use iccl_tests::{Job, as_rank};

#[test]
fn ranks_form_one_world_and_a_panic_fails_its_own_rank() {
    let program = as_rank(|| {
        let world = Communicator::world().unwrap();
        let (rank, mut sum) = (world.rank(), [world.rank() as u32 + 1]);
        world.all_reduce_in_place(&mut sum, ReduceOp::Sum).unwrap();
        drop(world);
        println!("the sum is {sum:?}");
        assert_ne!(rank, 1, "on purpose");
    });
    let outcome = Job::new(3, program).run();
    outcome.assert_success_but(&[1]).assert_printed(1, "on purpose");
    outcome.assert_printed(2, "the sum is [6]");
    assert!(catch_unwind(|| outcome.assert_success()).is_err());
}

#[test]
fn a_job_that_overruns_fails_with_its_output_and_leaves_no_process() {
    let job = Job::new(1, ["sh", "-c", "sleep 1000 & echo $! sleeps; wait"]);
    let mut running = job.limit(Duration::from_secs(3)).start();
    let output = running.wait_for_output(0, "sleeps");
    let failure = catch_unwind(|| running.wait()).unwrap_err();
    assert!(failure.downcast_ref::<String>().unwrap().contains("sleeps"));

    let stat = format!("/proc/{}/stat", output.split(' ').next().unwrap());
    let has_ended = || {
        thread::sleep(Duration::from_millis(10));
        !fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "))
    };
    assert!((0..3000).any(|_| has_ended()));
}
