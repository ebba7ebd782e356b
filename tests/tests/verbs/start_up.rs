//! Ranks that have asked for no transport take libfabric if it works, and otherwise TCP.

use std::env;

use iccl_tests::{Guests, Outcome, Rig, probe};

use crate::{job, world};

pub(crate) fn exercise() {
    comm::init_logging().unwrap();
    let before = Vec::from_iter(env::vars_os());
    let first = world();
    probe::exercise(&first);
    probe::exercise(&first.split(Some(0), -(first.rank() as i64)).unwrap().unwrap());
    probe::exercise(&world());
    let is_ours = |(name, _): &(std::ffi::OsString, _)| name.as_encoded_bytes().starts_with(b"FI_");
    assert_eq!(
        Vec::from_iter(env::vars_os().filter(is_ours)),
        Vec::from_iter(before.into_iter().filter(is_ours))
    );
}

/// Runs [`exercise`] without a choice of transport, and with a variable that has a value for each rank.
fn by_default(guests: &Guests, timeout: &str, name: &str, values: [&str; 2]) -> Outcome {
    let job = job(2, "exercise").env("INFINICCL_TRANSPORT", "auto").env("INFINICCL_LOG", "info");
    let job = job.env("INFINICCL_TIMEOUT", timeout);
    let running = Rig::Guests(guests.clone()).start_with(&job, |rank, mut command| {
        command.envs((!values[rank].is_empty()).then_some((name, values[rank])));
        command
    });
    running.wait()
}

/// Asserts that all three communicators of both ranks have used `transport`, after so many `warnings`.
#[track_caller]
fn assert_used(outcome: &Outcome, transport: &str, warnings: usize) {
    let printed = outcome.assert_success().to_string();
    let counts = [&format!("transport={transport}"), "instead of libfabric"]
        .map(|text| printed.matches(text).count());
    assert_eq!(counts, [6, warnings], "{printed}");
}

/// Rank 1 has only its second adapter, so rank 0 must not take its first.
pub(crate) fn verbs_is_the_default(guests: &Guests) {
    let outcome = by_default(guests, "3600", "FI_VERBS_IFACE", ["", "eth2"]);
    assert_used(&outcome, "Ofi", 0);
    outcome.assert_printed(0, "verbs;ofi_rxm").assert_printed(0, "rxe2");
}

/// Each rank has one adapter, and no link joins the two.
pub(crate) fn lost_packets_give_tcp(guests: &Guests) {
    let outcome = by_default(guests, "300", "FI_VERBS_IFACE", ["eth1", "eth2"]);
    assert_used(&outcome, "Tcp", 1);
    outcome.assert_printed(0, "no packet came from rank 1");
}

/// Rank 1's value asks for a larger completion queue than Soft-RoCE has.
pub(crate) fn an_endpoint_that_cannot_be_opened_gives_tcp(guests: &Guests) {
    let outcome = by_default(guests, "3600", "FI_UNIVERSE_SIZE", ["", "1024"]);
    assert_used(&outcome, "Tcp", 1);
    outcome.assert_printed(0, "rank 1 failed: fi_enable");
}
