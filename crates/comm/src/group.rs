//! Calls that run together.

use std::{fmt, mem};

use iccl_core::{Fault, MAX_CALLS, Op, Result};

use crate::call::{Call, Receipt};
use crate::pinned::Pinned;
use crate::validate::describe;
use crate::{Communicator, Request};

/// Calls that are recorded and then run together, so that none has to wait for an earlier one.
///
/// Ranks must still record their collectives in the same order. A group that is dropped does
/// nothing.
///
/// ```
/// use comm::{Communicator, op};
///
/// let world = Communicator::world()?;
/// let right = (world.rank() + 1) % world.size();
/// let left = (world.rank() + world.size() - 1) % world.size();
/// let (mine, mut theirs) = (vec![world.rank() as u64; 1 << 20], vec![0; 1 << 20]);
///
/// let mut group = world.group();
/// group.add(op::send(&mine, right, 0))?;
/// group.add(op::recv(&mut theirs, left, 0))?;
/// group.run()?;
/// assert_eq!(theirs[0], left as u64);
/// # Ok::<(), comm::Error>(())
/// ```
#[must_use = "a group does nothing until it is run or started"]
pub struct Group<'a> {
    communicator: Communicator,
    ops: Vec<Op>,
    buffers: Vec<Pinned<dyn Send + 'a>>,
}

impl<'a> Group<'a> {
    pub(crate) fn new(communicator: Communicator) -> Self {
        Self { communicator, ops: Vec::with_capacity(8), buffers: Vec::new() }
    }

    /// Checks `call` and records it. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// If an argument is wrong, or the group has 1,048,576 calls. The group is then as it was.
    #[inline]
    pub fn add<B: Send + 'a>(&mut self, mut call: Call<B>) -> Result<()> {
        if self.ops.len() == MAX_CALLS {
            return Err(Fault::Usage(format!("a group can hold at most {MAX_CALLS} calls")).into());
        }
        if !mem::needs_drop::<B>() {
            let regions = (call.locate)(&mut call.buffers);
            // References need no keeping: `'a` holds their borrows.
            if ![regions.0, regions.1].iter().any(|region| region.lies_in(&call.buffers)) {
                self.ops.push(describe(call.arguments, regions, self.communicator.place)?);
                return Ok(());
            }
        }
        let (buffers, regions) = Pinned::new(call.buffers, call.locate);
        let op = describe(call.arguments, regions, self.communicator.place)?;
        self.buffers.push(buffers.erase());
        self.ops.push(op);
        Ok(())
    }

    /// Runs the recorded calls, and blocks until all have finished.
    pub fn run(self) -> Result<Receipt> {
        // SAFETY: `add` validated each operation, and `self.buffers` or `'a` keeps its buffers alive and
        // out of everybody else's reach until this returns.
        unsafe { self.communicator.backend.run(&self.ops) }.map(Receipt)
    }
}

impl Group<'static> {
    /// Starts the recorded calls without blocking. Their buffers are not given back, so this suits
    /// [`RawBuffer`](crate::RawBuffer)s and inputs that are shared or no longer needed.
    pub fn start(self) -> Result<Request<GroupBuffers>> {
        let (buffers, ()) = Pinned::new(GroupBuffers { _pinned: self.buffers }, |_| ());
        // SAFETY: `add` validated each operation and pinned its buffers.
        Ok(unsafe { Request::start(&self.communicator.backend, &self.ops, buffers) }?)
    }
}

/// Keeps the buffers of a started [`Group`] alive.
pub struct GroupBuffers {
    _pinned: Vec<Pinned<dyn Send>>,
}

impl fmt::Debug for GroupBuffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupBuffers").finish_non_exhaustive()
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.ops.iter().map(|op| op.kind)).finish()
    }
}
