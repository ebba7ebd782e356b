//! Every vendor's device runtime behind one interface, loaded when it is first needed.
//!
//! - Each vendor is a row in `vendors`, which names its files, their directories, and which of
//!   four `abi`s they have. `search` finds the files, `look_alikes` checks whose they are, and a
//!   [`Runtime`] is a row that has been loaded. `drop_in` finds the NCCL that our own hides.
//! - A [`Device`] is one GPU or other accelerator. Entering it makes it the thread's current device
//!   and returns a [`DeviceGuard`], through which all work is enqueued.
//! - [`DeviceMemory`], [`PinnedMemory`], [`Event`] and [`OwnedStream`] own a runtime's resources.
//! - An [`AbortableStream`] runs the calls of a collective library that cannot abort them itself.
//! - A [`Module`] is our own PTX, which provides [`Kernel`]s on NVIDIA's GPUs: the
//!   [`ReduceKernel`], and the [`PoisonKernels`] that fill the outputs of a failed call with 0xFF.
//!   The [`BeginKernel`] compares the calls in the replays of a graph, and the [`ScaleKernel`]
//!   computes the products of a scaled sum.
//!
//! A stream has *passed* some work once that work is complete. A *stream wait* is a stream memory
//! operation, such as `cuStreamWaitValue64`, that blocks a stream until a word has a value.
//!
//! This crate is internal.

mod abi;
mod abortable;
mod captured_calls;
mod device;
mod drop_in;
mod graph;
mod look_alikes;
mod memory;
mod module;
mod pointers;
mod poison;
mod reduce;
mod replay;
mod runtime;
mod scale;
mod search;
mod stream;
mod vendors;

pub use abi::{CopyDirection, HostFunction, IpcHandle};
pub use abortable::AbortableStream;
pub use captured_calls::CapturedCalls;
pub use device::{Device, DeviceGuard};
pub use memory::{DeviceMemory, PinnedMemory};
pub use module::{Kernel, KernelArg, KernelLoader, Module};
pub use pointers::MemoryType;
pub use poison::{CheckArgs, PoisonKernels, StampArgs, Token, TokenRole, TokenSpec};
pub use reduce::{ReduceInputs, ReduceKernel, Reduction};
pub use replay::{BeginArgs, BeginEntry, BeginKernel, ReplayLog, ReplayRecord, ReplaySlot};
pub use runtime::Runtime;
pub use scale::ScaleKernel;
pub use stream::{Event, OwnedStream};
pub use vendors::{HAS_NCCL, feature_of, has_device, is_built};
