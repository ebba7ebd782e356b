//! What identifies operations in flight, and what they return.

use crate::Envelope;

/// Identifies a batch of operations that has been started, as an `MPI_Request` does.
#[derive(Debug, PartialEq, Eq)]
pub struct RequestId(pub usize);

/// The envelope of each receive in a batch that [returns one](crate::Op::returns_envelope), in the
/// order of the batch.
pub type Envelopes = Vec<Envelope>;
