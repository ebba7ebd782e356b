//! Forming the world of a job whose dead ranks `icclrun` replaces.

use iccl_bootstrap::broker::{Broker, Roster};
use iccl_bootstrap::{Launch, MemberHandle};
use iccl_core::clock::Deadline;
use iccl_core::{Error, ErrorDetail, ErrorKind, Result, Settings};
use iccl_hetero::DeviceSelection;

use crate::{Communicator, Config, Member, providers};

impl Communicator {
    /// Aborts this communicator, and creates one of all the job's ranks, including the replacements
    /// that `icclrun --max-restarts` has started for dead ones.
    ///
    /// Every survivor must call this, which matches the call of [`Self::world`] in a replacement.
    /// The ranks keep their numbers, and more of them may die during the call. The new communicator
    /// has this one's options and timeout. A replacement has none of the program's state, so send it
    /// that first.
    ///
    /// ```
    /// # use comm::{Communicator, ReduceOp};
    /// fn count(world: &Communicator, step: &mut u64) -> comm::Result<()> {
    ///     let mut furthest = [0];
    ///     world.all_reduce(&[*step], &mut furthest, ReduceOp::Max)?;
    ///     [*step] = furthest;
    ///     while *step < 100 {
    ///         world.barrier()?;
    ///         *step += 1;
    ///     }
    ///     Ok(())
    /// }
    ///
    /// let (mut world, mut step) = (Communicator::world()?, 0);
    /// while count(&world, &mut step).is_err() {
    ///     world = world.rejoin()?;
    /// }
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - [`PeerLost`](ErrorKind::PeerLost) if a rank has finished, or has failed and is not
    ///   replaced.
    /// - [`Timeout`](ErrorKind::Timeout) if a rank has not joined within the timeout with which this
    ///   communicator was created. The call can be repeated.
    /// - [`InvalidUsage`](ErrorKind::InvalidUsage) in a job without `--max-restarts`. The
    ///   communicator is then not aborted.
    #[doc(alias("respawn", "restart", "MPI_Comm_spawn"))]
    pub fn rejoin(&self) -> Result<Self> {
        if Launch::peek()?.broker()?.is_none() {
            let problem = "rejoin needs a job of `icclrun --max-restarts N`, since no other \
                           launcher replaces a dead rank; use recover to go on without it";
            return Err(ErrorDetail::Usage(problem.into()).into());
        }
        self.abort();
        let world = self.config.world()?;
        world.set_timeout(self.timeout())?;
        Ok(world)
    }
}

impl Config {
    /// Connects to the current process of every rank, whose handles come from `broker`.
    pub(crate) fn world_through(
        &self,
        broker: &Broker,
        settings: &Settings,
    ) -> Result<Communicator> {
        // The other ranks would wait until their timeout for one that fails before it calls them.
        providers::check(settings)?;
        let member = Member(broker.member()?);
        let mut deadline = Deadline::after(settings.timeout);
        let mut failed: Option<(Roster, Error)> = None;
        loop {
            let requested = broker.request(&member.handle().to_bytes(), &deadline);
            // This rank's earlier error may be why the others have ended.
            let roster = requested.map_err(|error| match &failed {
                Some((_, earlier)) if earlier.kind() != ErrorKind::PeerLost => {
                    ErrorDetail::extend(&error, format!("; the attempt before failed: {earlier}"))
                }
                _ => error,
            })?;
            // If a death made the previous attempt fail, `icclrun` has said so by now.
            let unexplained = failed.take().filter(|(previous, _)| !previous.is_cancelled());
            let error = match self.connect_to(&member, &roster, settings) {
                Ok(world) => return Ok(world),
                Err(error) => error,
            };
            tracing::debug!(epoch = roster.epoch, %error, "could not connect to the job's ranks");
            if roster.is_cancelled() {
                // The limit on restarts bounds how often the wait starts again.
                deadline = Deadline::after(settings.timeout);
            } else if let Some((_, first)) = unexplained {
                return Err(first);
            } else if deadline.has_passed() {
                return Err(error);
            }
            failed = Some((roster, error));
        }
    }

    fn connect_to(
        &self,
        member: &Member,
        roster: &Roster,
        settings: &Settings,
    ) -> Result<Communicator> {
        let handles = roster.handles.chunks(MemberHandle::BYTES).map(MemberHandle::from_bytes);
        let handles = handles.collect::<Result<Vec<_>>>()?;
        let interrupt = || {
            if !roster.is_cancelled() {
                return Ok(());
            }
            let (kind, message) =
                (ErrorKind::PeerLost, "a rank was lost as the ranks joined".into());
            Err(ErrorDetail::Relayed { kind, culprit: None, message }.into())
        };
        let selection = DeviceSelection::new(&settings.device);
        self.connect_as(member, &handles, roster.epoch, settings, selection, &interrupt)
    }
}
