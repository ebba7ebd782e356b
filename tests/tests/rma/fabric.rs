//! One-sided operations over libfabric's RMA.

use std::sync::atomic::Ordering::SeqCst;

use comm::rma::{Atomic, Compare, Context, Signal, Window};
use comm::{Communicator, ErrorKind};
use iccl_tests::fabric::{PROVIDERS, StandIn, forced};
use iccl_tests::{Hosts, Job, Rig, as_rank, probe, raise, rma};
use rustix::process::Signal as Unix;

use crate::{bad_input, faults};

const ENDPOINTS: &str = "INFINICCL_OFI_TX_MUX_ENDPOINTS";

fn world() -> Communicator {
    Communicator::world().unwrap()
}

#[test]
#[ignore = "needs libfabric and root"]
fn guarantees_hold_between_hosts_and_within_them() {
    let program = as_rank(|| rma::check_all(&world()));
    for provider in PROVIDERS {
        let job = forced(Job::new(3, &program), provider).env(ENDPOINTS, "2");
        Rig::Hosts(Hosts::new(2)).start(&job).wait().assert_success();
    }
}

#[test]
#[ignore = "needs libfabric"]
fn guarantees_hold_under_the_rules_of_other_providers() {
    let job = forced(Job::new(2, as_rank(|| rma::check_all(&world()))), "tcp").env(ENDPOINTS, "3");
    StandIn::build().under(job).env("FABRIC_STRICT", "1").run().assert_success();
}

/// Rank 1 is stopped, so the fence before its signal cannot end.
#[test]
#[ignore = "needs libfabric"]
fn one_targets_fence_holds_back_no_other_target() {
    let program = as_rank(|| {
        let comm = world();
        let (window, context) = (Window::new(&comm, 16).unwrap(), Context::new(&comm).unwrap());
        let signal = |rank| {
            let (data, word) = (window.at(rank, 8), window.at(rank, 0));
            context.put_signal(&[7_u64], data, word, Signal::Add(1)).unwrap();
        };
        // A stopped rank would not accept the connection.
        context.fetch(window.at(1, 0), Atomic::<u64>::Load).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            raise(Unix::STOP);
            [1, 2].into_iter().for_each(signal);
        } else {
            if comm.rank() == 1 {
                raise(Unix::STOP);
            }
            window.wait(0, Compare::Equal, 1_u64).unwrap();
            println!("signalled with {}", window.load::<u64>(8).unwrap());
        }
        context.quiet().and_then(|()| comm.barrier()).unwrap();
    });
    let mut running = forced(Job::new(3, program), "tcp").start();
    [0, 1].into_iter().for_each(|rank| running.wait_for_stop(rank));
    running.signal(0, Unix::CONT);
    running.wait_for_output(2, "signalled with 7");
    running.signal(1, Unix::CONT);
    running.wait().assert_success().assert_printed(1, "signalled with 7");
}

fn order_holds_with_endpoint_0_delayed(provider: &str) {
    let program = as_rank(|| {
        // Run one at a time, they show which guarantee a change breaks.
        let only = std::env::var("ICCL_ORDER_CHECK").ok();
        let checks =
            rma::ORDER_CHECKS.iter().filter(|(name, _)| only.as_ref().is_none_or(|it| it == name));
        let comm = world();
        checks.for_each(|(_, check)| check(&comm));
    });
    let standin = StandIn::build();
    for endpoints in ["1", "2", "3", "4"] {
        println!("with {endpoints} endpoints");
        let job = standin.under(forced(Job::new(3, &program), provider));
        let job = job.env("INFINICCL_OFI_STX_MAX", "2");
        job.env(ENDPOINTS, endpoints).env("FABRIC_DELAY_MS", "15").run().assert_success();
    }
}

#[test]
#[ignore = "needs libfabric"]
fn order_holds_on_tcp_for_1_to_4_endpoints() {
    order_holds_with_endpoint_0_delayed("tcp");
}

#[test]
#[ignore = "needs libfabric"]
fn order_holds_on_sockets_for_1_to_4_endpoints() {
    order_holds_with_endpoint_0_delayed("sockets");
}

#[test]
#[ignore = "needs libfabric"]
fn an_endpoint_that_is_closed_under_a_transfer_gives_an_error() {
    let program = as_rank(|| {
        let comm = world();
        let (window, context) =
            (Window::new(&comm, 16 << 20).unwrap(), Context::new(&comm).unwrap());
        let error = match comm.rank() {
            0 => context.put(&vec![1_u8; 16 << 20], window.at(1, 0)).and_then(|()| context.quiet()),
            _ => comm.barrier(),
        };
        assert!(
            error.as_ref().is_err_and(|it| it.to_string().contains("fi_writemsg")),
            "{error:?}"
        );
    });
    let standin = StandIn::build();
    let start = |endpoints: usize| {
        let job = standin.under(forced(Job::new(2, &program), "tcp"));
        job.env(ENDPOINTS, endpoints.to_string()).env("FABRIC_CLOSE_AT", "3").start()
    };
    [1, 2, 3, 4].map(start).into_iter().for_each(|running| _ = running.wait().assert_success());
}

#[test]
#[ignore = "needs libfabric"]
fn operations_take_every_endpoint_and_shared_contexts_are_bounded() {
    let program = as_rank(|| {
        let comm = world();
        let (window, context) = (Window::new(&comm, 8).unwrap(), Context::new(&comm).unwrap());
        (0..3).for_each(|_| _ = context.fetch(window.at(0, 0), Atomic::Add(1_u64)).unwrap());
        let [used, shared] =
            ["endpoints_used", "shared_contexts"].map(|it| StandIn::counter(it).load(SeqCst));
        println!("{used} used, {shared} shared");
    });
    let standin = StandIn::build();
    // The default context has three endpoints too.
    for (provider, most, shared) in
        [("sockets", "2", 2), ("sockets", "9", 6), ("sockets", "0", 0), ("tcp", "2", 0)]
    {
        let job = standin.under(forced(Job::new(2, &program), provider)).env(ENDPOINTS, "3");
        let job = job.env("INFINICCL_OFI_STX_MAX", most);
        job.run().assert_printed(0, &format!("3 used, {shared} shared"));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn a_set_up_that_fails_at_any_step_releases_everything() {
    let program = as_rank(|| {
        let [steps, open] = ["steps_to_failure", "open_objects"].map(StandIn::counter);
        let attempt = || -> comm::Result<()> {
            let ranks = Communicator::threads(2)?;
            let equip = |comm: &Communicator| Window::new(comm, 8).map(drop);
            let outcomes = std::thread::scope(|scope| {
                [0, 1]
                    .map(|rank| {
                        let comm = &ranks[rank];
                        scope.spawn(move || equip(comm))
                    })
                    .map(|it| it.join().unwrap())
            });
            outcomes.into_iter().collect::<comm::Result<()>>()?;
            Context::new(&ranks[0]).map(drop)
        };
        attempt().unwrap();
        let descriptors = probe::count("fd");
        let mut failures = 0;
        for step in (1..).step_by(if iccl_tests::is_full() { 1 } else { 3 }) {
            steps.store(step, SeqCst);
            let outcome = attempt();
            assert_eq!(open.load(SeqCst), 0, "step {step}");
            if steps.swap(0, SeqCst) > 0 {
                break;
            }
            // A target also works without a queue that can wake it.
            if let Err(error) = outcome {
                assert!(
                    error.to_string().contains("Cannot allocate memory"),
                    "step {step}: {error}"
                );
                failures += 1;
            }
        }
        assert!(failures > 15, "{failures}");
        // The bootstrap's root thread exits shortly after its ranks have left.
        assert!(
            probe::count("fd") <= descriptors + 4,
            "{descriptors}, and then {}",
            probe::count("fd")
        );
    });
    let job = StandIn::build();
    job.under(forced(Job::new(1, program), "sockets"))
        .env("INFINICCL_OFI_STX_MAX", "3")
        .env(ENDPOINTS, "2")
        .run()
        .assert_success();
}

#[test]
#[ignore = "needs libfabric"]
fn more_endpoints_than_the_provider_has_are_rejected() {
    let program = as_rank(|| {
        let error = Window::new(&world(), 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(
            ["ENDPOINTS=\"128\"", "1 to 127", "sockets"]
                .iter()
                .all(|it| error.to_string().contains(it)),
            "{error}"
        );
    });
    forced(Job::new(2, program), "sockets").env(ENDPOINTS, "128").run().assert_success();
}

#[test]
#[ignore = "needs libfabric and root"]
fn a_target_that_dies_is_named() {
    let program = as_rank(faults::depend_on_rank_1);
    for provider in PROVIDERS {
        let job = forced(Job::new(3, &program), provider).env(ENDPOINTS, "2");
        faults::assert_a_death_is_named(&Rig::Hosts(Hosts::new(3)), job);
    }
}

#[test]
#[ignore = "needs libfabric"]
fn a_window_that_its_rank_has_released_is_named() {
    let program = as_rank(bad_input::put_to_a_released_window);
    let jobs = PROVIDERS.map(|provider| forced(Job::new(2, &program), provider).start());
    jobs.into_iter().for_each(|running| _ = running.wait().assert_success());
}

#[test]
#[ignore = "needs libfabric"]
fn ranks_may_leave_without_a_barrier_and_leave_nothing_behind() {
    let program = as_rank(faults::come_and_go);
    PROVIDERS
        .iter()
        .for_each(|provider| _ = forced(Job::new(3, &program), provider).run().assert_success());
}
