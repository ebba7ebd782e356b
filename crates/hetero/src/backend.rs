//! The backend as `comm` sees it.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use iccl_core::{Backend, Fault, Op, Result, Senders, Ticket};

use crate::fabric::Fabric;
use crate::issue::{Flight, Issuer};
use crate::patience::{lock, until};
use crate::rank::Rank;
use crate::setup;
use crate::watch::Sentinel;
use crate::worker::Worker;

/// One rank of a communicator in which some rank has a device.
pub(crate) struct Hetero {
    /// A forked child has neither the threads nor the device, so it must not even drop this.
    inner: ManuallyDrop<Inner>,
}

struct Inner {
    /// Waits for abandoned batches and drops their buffers, which may wait for the whole device.
    reaper: Worker,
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
        let rank = Arc::new(rank);
        let sentinel = Sentinel::post(&rank).map_err(|error| rank.fail(error))?;
        let (reaper, issuer) = (Worker::new("iccl-reaper"), Arc::new(Issuer::new(rank)));
        Ok(Self {
            inner: ManuallyDrop::new(Inner { reaper, issuer, sentinel, flights: Mutex::default() }),
        })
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

impl Issuer {
    /// However this returns, the host's buffers are free.
    fn land(&self, flight: Flight) -> Result<Senders> {
        let Flight { host, collective_job, message_job, messages, on_device } = flight;
        let senders = host.map_or(Ok(Senders::new()), |ticket| self.rank.host.wait(ticket));
        self.collectives.wait(collective_job);
        self.messages.wait(message_job);
        let senders = senders?;
        match on_device {
            Some(number) => self.wait_for_device(number)?,
            None if collective_job + message_job > 0 => self.rank.host.check()?,
            None => {}
        }
        Ok(messages.and_then(|it| it.senders.get().cloned()).unwrap_or(senders))
    }

    fn has_landed(&self, flight: &Flight) -> bool {
        flight.host.as_ref().is_none_or(|ticket| self.rank.host.is_done(ticket))
            && self.collectives.has_finished(flight.collective_job)
            && self.messages.has_finished(flight.message_job)
    }

    fn has_passed(&self, number: u64) -> Result<bool> {
        let (rank, gear) = (&self.rank, self.rank.gear()?);
        let passed =
            rank.host.check().and_then(|()| gear.ledger.has_passed(&gear.device.enter()?, number));
        passed.map_err(|error| rank.fail(error))
    }

    fn wait_for_device(&self, number: u64) -> Result<()> {
        until(|| self.has_passed(number)).and_then(|()| self.rank.verdict())
    }

    /// Waits for every call on device memory so far.
    fn drain(&self) -> Result<()> {
        self.rank.host.check()?;
        let Some(gear) = &self.rank.gear else { return Ok(()) };
        let order = self.order();
        let ([collective_job, message_job], latest) =
            (order.device_jobs, gear.ledger.await_latest());
        drop(order);
        self.land(Flight {
            collective_job,
            message_job,
            on_device: Some(latest),
            ..Flight::default()
        })
        .map(drop)
    }
}

impl Backend for Hetero {
    fn name(&self) -> &'static str {
        self.rank().host.name()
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
        let (has_landed, on_device) = (issuer.has_landed(flight), flight.on_device);
        drop(flights);
        has_landed && on_device.is_none_or(|number| issuer.has_passed(number).unwrap_or(true))
    }

    fn wait(&self, ticket: Ticket) -> Result<Senders> {
        self.inner.issuer.land(self.take(&ticket)?)
    }

    fn abandon(&self, ticket: Ticket, buffers: Box<dyn Send>) {
        let Ok(flight) = self.take(&ticket) else { return std::mem::forget(buffers) };
        let flight = match flight {
            Flight {
                host: Some(ticket),
                collective_job: 0,
                message_job: 0,
                on_device: None,
                ..
            } => {
                return self.rank().host.abandon(ticket, buffers);
            }
            flight => flight,
        };
        // Should the job never run, the buffers leak instead of going too early.
        let (issuer, buffers) = (Arc::clone(&self.inner.issuer), ManuallyDrop::new(buffers));
        _ = self.inner.reaper.post(move || {
            _ = issuer.land(flight);
            drop(ManuallyDrop::into_inner(buffers));
        });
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
        self.inner.issuer.drain().and_then(|()| self.status())
    }

    fn abort(&self) {
        if !self.rank().host.is_inherited() {
            self.rank().fail(Fault::Aborted { rank: self.rank().number() }.into());
            self.inner.sentinel.alert();
        }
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
        let Inner { reaper, issuer, sentinel, .. } = unsafe { ManuallyDrop::take(&mut self.inner) };
        let rank = Arc::clone(&issuer.rank);
        rank.host.report_panic();
        _ = issuer.drain().map_err(|error| rank.fail(error));
        // The sentinel outlasts all that could wait for a stream.
        drop((reaper, issuer, sentinel));
        let Some(Rank { gear, host, .. }) = Arc::into_inner(rank) else { return };
        // The peers hear first, since freeing the gear waits for the program's own streams.
        drop(host);
        let library = |fabric: &Fabric| Some(fabric.library()?.comms.clone());
        let comms =
            gear.and_then(|gear| Some((gear.fabric.as_ref().and_then(library)?, gear.device)));
        comms.into_iter().for_each(|(comms, device)| comms.close(device));
    }
}
