//! Blocking sends, receives and probes, as methods that borrow their buffers.

use iccl_core::{Envelope, ErrorDetail, Result};
use iccl_os::process::wait_for_drain;

use crate::buffer::{Data, DataMut};
use crate::validate::no_such_rank;
use crate::{Call, Communicator, Plain, op};

/// # Point-to-point
///
/// A receive matches the oldest message from its peer that has the same tag, and a message matches
/// the oldest receive that is posted for it. The two must agree on the element type. Messages and
/// collectives are independent, so neither waits for the other.
///
/// | If the receiver knows | Use |
/// |---|---|
/// | The tag and the length | [`recv`](Self::recv), or [`recv_any`](Self::recv_any) for any sender |
/// | A limit for the length | [`recv_up_to`](Self::recv_up_to) |
/// | Only the type | [`recv_vec`](Self::recv_vec) |
/// | Nothing | [`probe`](Self::probe) or [`try_probe`](Self::try_probe), and then a receive |
///
/// In the last three rows, `peer` and `tag` are each a number, or `None` for any.
impl Communicator {
    /// Sends `input` to `peer`, which may be this rank.
    ///
    /// A small message is buffered while there is room, but a large one waits for its matching
    /// receive. Ranks that send to each other before they receive must therefore put both calls in
    /// a [`Group`](crate::Group), or they can deadlock until the timeout.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// // Pass a value along the ranks, each of which adds 1.
    /// let mut value = [100];
    /// if comm.rank() > 0 {
    ///     comm.recv(&mut value, comm.rank() - 1, 0)?;
    /// }
    /// assert_eq!(value, [100 + comm.rank() as i32]);
    /// if comm.rank() + 1 < comm.size() {
    ///     comm.send(&[value[0] + 1], comm.rank() + 1, 0)?;
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclSend", "MPI_Send"))]
    pub fn send<T>(&self, input: &(impl Data<T> + ?Sized), peer: usize, tag: u32) -> Result<()> {
        self.run(op::send(input, peer, tag)).map(drop)
    }

    /// Receives a message with this `tag` from `peer` into `output`, which must be exactly as long
    /// as the message.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// const TAG: u32 = 7;
    /// if comm.rank() == 0 {
    ///     comm.send(&[1.5_f32, 2.5], 2, TAG)?;
    /// } else if comm.rank() == 2 {
    ///     let mut output = [0.0_f32; 2];
    ///     comm.recv(&mut output, 0, TAG)?;
    ///     assert_eq!(output, [1.5, 2.5]);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclRecv", "MPI_Recv"))]
    pub fn recv<T>(
        &self,
        output: &mut (impl DataMut<T> + ?Sized),
        peer: usize,
        tag: u32,
    ) -> Result<()> {
        self.run(op::recv(output, peer, tag)).map(drop)
    }

    /// Receives a message with this `tag` from any rank into `output`, and returns the rank that
    /// sent it.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// if comm.rank() == 0 {
    ///     for _ in 1..comm.size() {
    ///         let mut result = [0];
    ///         let sender = comm.recv_any(&mut result, 0)?;
    ///         assert_eq!(result, [10 * sender as i32]);
    ///     }
    /// } else {
    ///     comm.send(&[10 * comm.rank() as i32], 0, 0)?;
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_ANY_SOURCE")]
    pub fn recv_any<T>(&self, output: &mut (impl DataMut<T> + ?Sized), tag: u32) -> Result<usize> {
        Ok(self.run_receive(op::recv_any(output, tag))?.sender)
    }

    /// Receives a message that may be shorter than `output`, and returns its length, sender and tag.
    /// The rest of `output` is left as it is.
    ///
    /// ```
    /// let world = comm::Communicator::world()?;
    /// world.send(&[1_u32, 2, 3], world.rank(), 7)?;
    ///
    /// let mut tokens = [0_u32; 64];
    /// let envelope = world.recv_up_to(&mut tokens, None, None)?;
    /// assert_eq!(tokens[..envelope.len], [1, 2, 3]);
    /// assert_eq!((envelope.sender, envelope.tag), (world.rank(), 7));
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// Into device memory, the message passes through host memory, and this returns once it is there.
    ///
    /// # Errors
    ///
    /// A message that is longer than `output`, or has another type, is not truncated or converted. It
    /// fails the communicator with [`Mismatch`](crate::ErrorKind::Mismatch).
    #[doc(alias("MPI_ANY_TAG", "MPI_Get_count", "MPI_ERR_TRUNCATE"))]
    pub fn recv_up_to<T>(
        &self,
        output: &mut (impl DataMut<T> + ?Sized),
        peer: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Envelope> {
        self.run_receive(op::recv_up_to(output, peer, tag))
    }

    /// Receives a message of any length into a new `Vec`. Matching the message and allocating for it
    /// are one step, so several threads may do this at once.
    ///
    /// ```
    /// let world = comm::Communicator::world()?;
    /// world.send("a prompt".as_bytes(), world.rank(), 7)?;
    ///
    /// let (prompt, envelope) = world.recv_vec::<u8>(None, 7)?;
    /// assert_eq!((&prompt[..], envelope.sender), (&b"a prompt"[..], world.rank()));
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The communicator fails if the message has another type, or if there is no memory for it.
    #[doc(alias("MPI_Mprobe", "MPI_Mrecv", "receive_vec"))]
    pub fn recv_vec<T: Plain>(
        &self,
        peer: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(Vec<T>, Envelope)> {
        let mut output = Vec::new();
        let envelope = self.run_receive(op::recv_vec(&mut output, peer, tag))?;
        Ok((output, envelope))
    }

    /// Waits for a message that no posted receive takes, and returns its envelope without receiving
    /// it. The next receive with that sender and tag gets this message.
    ///
    /// That may be another thread's receive. Threads that compete for messages should use
    /// [`recv_vec`](Self::recv_vec) or [`recv_up_to`](Self::recv_up_to).
    ///
    /// ```
    /// let world = comm::Communicator::world()?;
    /// world.send(&[0.5_f32; 3], world.rank(), 7)?;
    ///
    /// let envelope = world.probe(None, None)?;
    /// assert_eq!(envelope.dtype, comm::DataType::F32);
    /// let mut logits = vec![0.0_f32; envelope.len];
    /// world.recv(&mut logits, envelope.sender, envelope.tag)?;
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// It times out as a receive does. To wait for as long as it takes, run [`op::probe`] with a
    /// [timeout](Call::timeout) of `Duration::MAX`.
    #[doc(alias = "MPI_Probe")]
    pub fn probe(
        &self,
        peer: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Envelope> {
        self.run_receive(op::probe(peer, tag))
    }

    /// Like [`probe`](Self::probe), but returns `None` at once if no such message has arrived.
    ///
    /// ```
    /// const STOP: u32 = 9;
    ///
    /// let world = comm::Communicator::world()?;
    /// assert!(world.try_probe(None, STOP)?.is_none());
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// A loop around this has no timeout, but it fails when a rank has died.
    #[doc(alias = "MPI_Iprobe")]
    pub fn try_probe(
        &self,
        peer: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Envelope>> {
        let peer = peer.into();
        if let Some(peer) = peer.filter(|&peer| peer >= self.size()) {
            return Err(no_such_rank("peer", peer, self.size()));
        }
        wait_for_drain();
        self.backend.try_probe(peer, tag.into())
    }

    /// Runs a call that returns an envelope.
    #[inline]
    fn run_receive<B>(&self, call: Call<B>) -> Result<Envelope> {
        let envelope = self.run(call)?.envelopes().first().copied();
        envelope.ok_or_else(|| ErrorDetail::Internal("a receive has no envelope".into()).into())
    }
}
