//! Growing a running job, and merging two.
//!
//! Every rank makes a member of its own, and each job all-gathers their handles. One rank of each,
//! its *leader*, swaps the lists with the other and broadcasts both. Then all members connect.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use iccl_bootstrap::{self as bootstrap, Interrupt};
use iccl_core::clock::Deadline;
use iccl_core::{Error, ErrorDetail, ErrorKind, Result};
use iccl_hetero::DeviceSelection;

use crate::{Communicator, Member, MemberHandle, op, providers};

/// What the other ranks allow their leader beyond its own deadlines, so that its timeout does not
/// make their communicator fail.
const LEADER_GRACE: Duration = Duration::from_secs(30);

impl Communicator {
    /// Waits for another job to call [`merge`](Self::merge), and creates a communicator of both.
    /// This job's ranks keep their numbers, and the other's follow in their order.
    ///
    /// This is a collective. One rank passes a [`Member`] whose handle the other job has, and the
    /// others pass `None`. If several pass one, that of the lowest rank counts. The member can be
    /// used again, and each call admits the job that has waited longest.
    ///
    /// Each rank keeps its settings, its timeout and its device. This communicator stays usable.
    ///
    /// ```
    /// use comm::{Communicator, Member, MemberHandle};
    ///
    /// let world = Communicator::world()?;
    /// let member = Member::new()?;
    /// let published = member.handle().to_string();
    ///
    /// // This would be another program, which has read the handle from a file or a store.
    /// let other = std::thread::spawn(move || {
    ///     let handle: MemberHandle = published.parse()?;
    ///     Communicator::world()?.merge(Some(&handle))?.barrier()
    /// });
    ///
    /// let grown = world.grow(Some(&member))?;
    /// assert_eq!((grown.rank(), grown.size()), (0, 2));
    /// grown.barrier()?;
    /// # other.join().unwrap()?;
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if no rank passes a member, if no job comes before the timeout, or if a rank of either
    /// job is lost. Only the loss of one of its own ranks makes this communicator fail, and only such
    /// a loss has a culprit. Other errors name ranks by their numbers in the new communicator.
    #[doc(alias("ncclCommGrow", "MPI_Comm_accept", "MPI_Intercomm_merge"))]
    pub fn grow(&self, member: Option<&Member>) -> Result<Self> {
        self.unite(Side::Grow(member))
    }

    /// Joins the job that calls [`grow`](Self::grow) with the member of `handle`, and returns the
    /// communicator of both. A single new process calls this on a world of one rank.
    ///
    /// This is a collective. At least one rank passes the handle, and that of the lowest counts.
    ///
    /// # Errors
    ///
    /// Fails as [`Self::grow`] does, and at once if the handle's process has exited.
    #[doc(alias("MPI_Comm_connect", "MPI_Intercomm_merge"))]
    pub fn merge(&self, handle: Option<&MemberHandle>) -> Result<Self> {
        self.unite(Side::Merge(handle))
    }

    fn unite(&self, side: Side<'_>) -> Result<Self> {
        let mut settings = self.backend.service().settings();
        settings.device.index = self.device().index();
        let member = providers::check(&settings).and_then(|()| Member::new());
        let mut offers = vec![Offer::zeroed(); self.size()];
        let offer = Offer::new(side, member.as_ref().ok(), settings.timeout);
        let all = bytemuck::cast_slice_mut::<_, u8>(&mut offers);
        self.run(op::all_gather(bytemuck::bytes_of(&offer), all).internal())?;
        let leader = leader(&offers, side)?;

        let interrupt = &|| {
            iccl_os::idle::check_interrupt();
            self.status()
        };
        let outcome = (self.rank() == leader).then(|| {
            member.as_ref().map_err(Clone::clone)?;
            let own = Vec::from_iter(offers.iter().map(|offer| offer.handle));
            side.swap(&own, &Deadline::after(settings.timeout), interrupt)
        });
        // The leader has one timeout to find the other leader, and one to swap the lists.
        let limit = 2 * Duration::from_millis(offers[leader].timeout_ms) + LEADER_GRACE;
        let handles = self.broadcast_outcome(outcome, leader, limit)?;
        let selection = DeviceSelection::new(&settings.device);
        let united = self.config.connect_as(&member?, &handles, 0, &settings, selection, interrupt);
        united.map_err(|error| self.status().err().unwrap_or_else(|| without_blame(error)))
    }

    /// Gives every rank the handles or the error that `leader` has.
    fn broadcast_outcome(
        &self,
        outcome: Option<Result<Vec<bootstrap::MemberHandle>>>,
        leader: usize,
        limit: Duration,
    ) -> Result<Vec<bootstrap::MemberHandle>> {
        let (has_failed, mut bytes) = match outcome {
            Some(Ok(handles)) => (false, bytemuck::cast_slice::<_, u8>(&handles).to_vec()),
            Some(Err(error)) => (true, ErrorDetail::encode(&error, None)),
            None => (false, Vec::new()),
        };
        let mut header = [u64::from(has_failed), bytes.len() as u64];
        self.run(op::broadcast_in_place(&mut header[..], leader).timeout(limit).internal())?;
        bytes.resize(header[1] as usize, 0);
        self.run(op::broadcast_in_place(&mut bytes, leader).internal())?;
        if header[0] != 0 {
            return Err(ErrorDetail::decode(&bytes));
        }
        bytes.chunks(MemberHandle::BYTES).map(bootstrap::MemberHandle::from_bytes).collect()
    }
}

/// A rank whose call has failed drops its member, and so may seem to the others to be lost.
fn without_blame(error: Error) -> Error {
    if error.kind() != ErrorKind::PeerLost {
        return error;
    }
    let message = format!("cannot merge, since a rank has exited or its call has failed: {error}");
    ErrorDetail::Relayed { kind: error.kind(), culprit: None, message }.into()
}

/// The call that a rank has made, with its argument.
#[derive(Clone, Copy)]
enum Side<'a> {
    Grow(Option<&'a Member>),
    Merge(Option<&'a MemberHandle>),
}

impl Side<'_> {
    /// Returns the handles of both jobs.
    fn swap(
        self,
        own: &[bootstrap::MemberHandle],
        deadline: &Deadline,
        interrupt: Interrupt<'_>,
    ) -> Result<Vec<bootstrap::MemberHandle>> {
        match self {
            Self::Grow(Some(member)) => member.0.accept(own, deadline, interrupt),
            Self::Merge(Some(handle)) => handle.0.merge(own, deadline, interrupt),
            _ => Err(self.no_leader()),
        }
    }

    fn no_leader(self) -> Error {
        let name = if matches!(self, Self::Grow(_)) { "member" } else { "handle" };
        ErrorDetail::argument(name, "is missing on every rank, but one rank must pass it")
    }
}

/// What a rank tells the others of its job.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    timeout_ms: u64,
    /// Zeros if the rank has failed to make its member.
    handle: bootstrap::MemberHandle,
    grows: u32,
    can_lead: u32,
}

impl Offer {
    fn new(side: Side<'_>, member: Option<&Member>, timeout: Duration) -> Self {
        Self {
            timeout_ms: timeout.as_millis() as u64,
            handle: member.map_or_else(Zeroable::zeroed, |member| member.0.handle()),
            grows: matches!(side, Side::Grow(_)).into(),
            can_lead: matches!(side, Side::Grow(Some(_)) | Side::Merge(Some(_))).into(),
        }
    }
}

/// The rank that broadcasts the outcome. If one has failed, its error is the outcome.
fn leader(offers: &[Offer], side: Side<'_>) -> Result<usize> {
    if let Some(rank) = offers.iter().position(|offer| offer.grows != offers[0].grows) {
        let call = |rank: usize| if offers[rank].grows == 0 { "merge" } else { "grow" };
        let claims = format!("rank 0 called {}, but rank {rank} called {}", call(0), call(rank));
        return Err(ErrorDetail::Disagreement { subject: "the call".into(), rank, claims }.into());
    }
    let failed = offers.iter().position(|offer| offer.handle == Zeroable::zeroed());
    failed.or(offers.iter().position(|offer| offer.can_lead != 0)).ok_or_else(|| side.no_leader())
}
