//! The backend as `comm` sees it.

use std::any::Any;
use std::collections::HashMap;
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, Mutex};

use iccl_core::{Backend, Error, Fault, Op, Probe, Result, Senders, Ticket, lock};

use crate::fabric::Fabric;
use crate::flight::Flight;
use crate::issue::Issuer;
use crate::rank::Rank;
use crate::setup;
use crate::watch::Sentinel;

/// One rank of a communicator in which some rank has a device.
pub(crate) struct Hetero {
    /// A forked child has neither the threads nor the device, so it must not even drop this.
    inner: ManuallyDrop<Inner>,
}

struct Inner {
    issuer: Arc<Issuer>,
    sentinel: Sentinel,
    flights: Mutex<Flights>,
}

#[derive(Default)]
struct Flights {
    by_ticket: HashMap<usize, Flight>,
    issued: usize,
}

impl Hetero {
    pub(crate) fn new(rank: Rank) -> Result<Self> {
        let issuer = Arc::new(Issuer::new(Arc::new(rank)));
        let sentinel = Sentinel::post(&issuer).map_err(|error| issuer.rank.fail(error))?;
        Ok(Self { inner: ManuallyDrop::new(Inner { issuer, sentinel, flights: Mutex::default() }) })
    }

    #[inline]
    fn rank(&self) -> &Rank {
        &self.inner.issuer.rank
    }

    fn take(&self, ticket: &Ticket) -> Result<Flight> {
        if self.rank().host.is_inherited() {
            self.rank().host.check()?;
        }
        let flight = lock(&self.inner.flights).by_ticket.remove(&ticket.0);
        flight.ok_or_else(|| Fault::Internal("a ticket was used twice".into()).into())
    }
}

impl Backend for Hetero {
    fn name(&self) -> &'static str {
        self.rank().host.name()
    }

    fn host(&self) -> &dyn Any {
        self.rank().host.host()
    }

    unsafe fn start(&self, ops: &[Op]) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        let flight = unsafe { self.inner.issuer.issue(ops, true) }?;
        let mut flights = lock(&self.inner.flights);
        flights.issued += 1;
        let number = flights.issued;
        flights.by_ticket.insert(number, flight);
        Ok(Ticket(number))
    }

    fn is_done(&self, ticket: &Ticket) -> bool {
        if self.rank().host.is_inherited() {
            return true;
        }
        let (issuer, flights) = (&self.inner.issuer, lock(&self.inner.flights));
        let Some(flight) = flights.by_ticket.get(&ticket.0) else { return true };
        let (has_landed, on_device) = (issuer.has_left_host(flight), flight.on_device);
        drop(flights);
        has_landed && on_device.is_none_or(|number| issuer.has_passed(number).unwrap_or(true))
    }

    fn wait(&self, ticket: Ticket) -> Result<Senders> {
        self.inner.issuer.land(self.take(&ticket)?)
    }

    fn abandon(&self, ticket: Ticket, buffers: Box<dyn Send>) {
        match self.take(&ticket) {
            Ok(flight) => lock(&self.inner.issuer.abandoned).push((flight, buffers)),
            Err(_) => mem::forget(buffers),
        }
    }

    #[inline]
    unsafe fn run(&self, ops: &[Op]) -> Result<Senders> {
        // SAFETY: the caller's promise.
        self.inner.issuer.land(unsafe { self.inner.issuer.issue(ops, false) }?)
    }

    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
        let issuer = &self.inner.issuer;
        // A library cannot split while it has calls in flight.
        issuer.drain()?;
        let _order = issuer.order();
        issuer.collectives.wait(issuer.collectives.latest());
        setup::split(self.rank(), members)
    }

    fn shrink(&self, members: &[usize]) -> Result<Box<dyn Backend>> {
        setup::shrink(self.rank(), members)
    }

    fn algorithms(&self) -> String {
        self.rank().host.algorithms()
    }

    fn device_path(&self) -> Option<&str> {
        Some(&self.rank().layout.account)
    }

    fn synchronize(&self) -> Result<()> {
        self.inner.issuer.drain()?;
        // The sentinel needs the lock meanwhile.
        let probes = lock(&self.rank().probes).clone();
        probes.iter().try_for_each(|probe| probe.wait())?;
        self.status()
    }

    fn replays(&self) -> bool {
        self.rank().layout.is_whole()
    }

    fn watch(&self, probe: Arc<dyn Probe>) {
        lock(&self.rank().probes).push(probe);
    }

    fn unwatch(&self, probe: &dyn Probe) {
        lock(&self.rank().probes).retain(|it| !std::ptr::addr_eq(Arc::as_ptr(it), probe));
    }

    fn check(&self) -> Result<()> {
        self.rank().host.check()
    }

    fn fail(&self, error: Error) -> Error {
        let failure = self.rank().fail(error);
        if !self.rank().host.is_inherited() {
            self.inner.sentinel.alert();
        }
        failure
    }

    fn abort(&self) {
        self.fail(Fault::Aborted { rank: self.rank().number() }.into());
    }

    fn status(&self) -> Result<()> {
        self.rank().status()
    }
}

impl Drop for Hetero {
    fn drop(&mut self) {
        if self.rank().host.is_inherited() {
            return;
        }
        // SAFETY: `self.inner` is not used again.
        let Inner { issuer, sentinel, .. } = unsafe { ManuallyDrop::take(&mut self.inner) };
        issuer.rank.host.report_panic();
        _ = issuer.drain().map_err(|error| issuer.rank.fail(error));
        // The sentinel outlasts all that could wait for a stream.
        issuer.collectives.wait(issuer.collectives.latest());
        issuer.messages.wait(issuer.messages.latest());
        drop(sentinel);
        let Some(Issuer { rank, abandoned, .. }) = Arc::into_inner(issuer) else { return };
        let Some(Rank { gear, host, twin, .. }) = Arc::into_inner(rank) else {
            return mem::forget(abandoned);
        };
        // The peers hear first, since freeing the rest waits for the program's own streams.
        drop((host, twin, abandoned));
        let library = |fabric: &Fabric| Some(fabric.library()?.comms.clone());
        let comms =
            gear.and_then(|gear| Some((gear.fabric.as_ref().and_then(library)?, gear.device)));
        comms.into_iter().for_each(|(comms, device)| comms.close(device));
    }
}
