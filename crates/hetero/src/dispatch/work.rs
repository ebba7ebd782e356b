//! Tests, waits for and cancels submitted batches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iccl_core::{Envelopes, RequestId, Result, lock};

use crate::dispatch::completed::BatchStart;
use crate::dispatch::submit::{DeviceJobs, Dispatcher};
use crate::staging::messages::Messages;
use crate::unordered::{self, Message};
use crate::wait::wait_until;

/// The parts of a submitted batch, all of which must complete.
#[derive(Default)]
pub(crate) struct Work {
    pub host: Option<RequestId>,
    /// The last job of each proxy that the caller must wait for, or 0 for none.
    pub collective_job: u64,
    pub message_job: u64,
    pub messages: Option<Arc<Messages>>,
    /// The unordered and the inexact messages on device memory, which the host's part covers.
    pub unordered: Vec<Arc<Message>>,
    /// The batch's number in the event queue, if the caller waits for the stream.
    pub on_device: Option<u64>,
    /// Its place in the count of completed collectives, if it has any.
    pub(super) counted: Option<BatchStart>,
}

impl Work {
    pub(crate) fn of_unordered(request_id: RequestId, unordered: Vec<Arc<Message>>) -> Self {
        Self { host: Some(request_id), unordered, ..Self::default() }
    }

    /// The receives that a wait will upload. The host's part must be complete.
    pub(crate) fn uploads(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.unordered.iter().filter(|message| message.needs_upload())
    }
}

impl Dispatcher {
    /// Waits for `work`. Even after an error, its buffers in host memory are no longer in use.
    #[inline]
    pub(crate) fn wait(&self, work: Work) -> Result<Envelopes> {
        let Work { host, collective_job, message_job, messages, unordered, on_device, counted } =
            work;
        let envelopes =
            host.map_or(Ok(Envelopes::new()), |request_id| self.rank.host.wait(request_id));
        self.collectives.wait(collective_job);
        self.messages.wait(message_job);
        let staged = messages.and_then(|it| it.envelopes.get().cloned());
        let envelopes = envelopes.map(|on_host| staged.unwrap_or(on_host));
        let envelopes = if unordered.is_empty() {
            envelopes
        } else {
            unordered::finish(&unordered, envelopes, &self.rank)
        }?;
        let outcome = match on_device {
            Some(number) => wait_until(|| self.is_complete(number))
                .and_then(|()| self.rank.check_results())
                .map(|()| self.completed.confirm_on_device(number)),
            None if collective_job + message_job > 0 => self.rank.check(),
            None => Ok(()),
        };
        match (outcome, counted) {
            (Ok(()), Some(start)) => self.completed.confirm_on_host(start),
            // A batch that was counted before the failure has valid outputs.
            (Err(_), Some(start)) if !self.completed.try_exclude(start) => {}
            (outcome, _) => outcome?,
        }
        Ok(envelopes)
    }

    /// Whether the host's part of `work` is complete.
    pub(crate) fn is_host_done(&self, work: &Work) -> bool {
        work.host.as_ref().is_none_or(|request_id| self.rank.host.test(request_id))
            && self.collectives.has_finished(work.collective_job)
            && self.messages.has_finished(work.message_job)
    }

    /// Whether the streams have passed batch `number` of the event queue. This calls the driver.
    pub(crate) fn is_complete(&self, number: u64) -> Result<bool> {
        let (rank, device_state) = (&self.rank, self.rank.device_state()?);
        let passed = rank
            .check()
            .and_then(|()| device_state.events.is_complete(&device_state.device.enter()?, number));
        passed.map_err(|error| rank.fail(error))
    }

    /// Retires the batches that the streams have passed. This calls the driver.
    pub(super) fn retire_passed(&self) -> Result<()> {
        let Some(device_state) = &self.rank.device_state else { return Ok(()) };
        let current = device_state.device.enter()?;
        current.ignoring_captures(|| device_state.events.is_complete(&current, u64::MAX)).map(drop)
    }

    /// Cancels `work` if it is only unmatched receives, which the engine matches.
    pub(crate) fn cancel(&self, work: &Work) -> bool {
        let is_cancelled = match work {
            // The thread for messages may still use the buffer of one that it has been given.
            _ if !work.unordered.iter().all(|message| message.is_settled()) => false,
            Work { host: None, messages: Some(messages), .. } => messages.cancel(&self.rank),
            Work { host: Some(id), messages: None, collective_job: 0, on_device: None, .. } => {
                self.rank.host.cancel(id)
            }
            _ => false,
        };
        if is_cancelled {
            work.unordered.iter().for_each(|message| message.mark_cancelled());
        }
        is_cancelled
    }

    /// Waits for every call on device memory so far, and for the replays that have been launched.
    pub(crate) fn drain(&self) -> Result<()> {
        self.rank.check()?;
        let Some(device_state) = &self.rank.device_state else { return Ok(()) };
        device_state.replays.order.wait(&self.rank)?;
        let order = self.order();
        let DeviceJobs { collective_job, message_job } = order.device_jobs;
        let on_device = Some(device_state.events.mark_latest_awaited());
        drop(order);
        self.wait(Work { collective_job, message_job, on_device, ..Work::default() }).map(drop)
    }

    /// Whether the streams and the proxies have finished every call and replay. This calls the
    /// driver.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        let proxies = [&self.collectives, &self.messages];
        if self.is_announcing() || !proxies.iter().all(|it| it.has_finished(it.latest())) {
            return Ok(false);
        }
        let Some(device_state) = &self.rank.device_state else { return Ok(true) };
        let current = device_state.device.enter()?;
        current.ignoring_captures(|| {
            Ok(device_state.events.is_complete(&current, u64::MAX)?
                && device_state.replays.is_idle(&current)?)
        })
    }

    /// Drops the buffers of the detached batches that are complete. Dropping one may wait for the
    /// whole device, so no lock is held meanwhile.
    pub(crate) fn reap_detached(&self) {
        iccl_native::end_polling();
        let oldest = self
            .rank
            .device_state
            .as_ref()
            .and_then(|device_state| device_state.events.oldest())
            .map(|it| it.0);
        let has_failed = self.rank.service().check().is_err();
        let has_ended = |(work, _): &mut (Work, _)| {
            let is_queued =
                work.on_device.zip(oldest).is_some_and(|(number, oldest)| oldest <= number);
            self.is_host_done(work) && (has_failed || !is_queued)
        };
        let ended = Vec::from_iter(lock(&self.detached).extract_if(.., has_ended));
        self.is_reaping.store(!ended.is_empty(), Relaxed);
        for (work, _buffers) in ended {
            _ = self.wait(work);
        }
        self.is_reaping.store(false, Relaxed);
    }
}
