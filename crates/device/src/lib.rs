//! Every vendor's runtime behind one interface, loaded when it is first needed.
//!
//! - A vendor is a row in `kit`: its files, where they lie, and which of three `abi`s they speak.
//!   `search` finds the files, and a [`Runtime`] is a row that has been loaded.
//! - A [`Device`] is one card. Entering it gives a [`Current`], through which all work is queued.
//! - [`DeviceMemory`], [`Pinned`], [`Event`], [`OwnedStream`] and [`Fold`] own what a runtime gave.
//! - A [`Module`] is PTX of our own, which gives [`Kernel`]s on NVIDIA's cards.
//!
//! This crate is internal.

mod abi;
mod device;
mod fold;
mod guard;
mod kit;
mod memory;
mod module;
mod pointers;
mod runtime;
mod search;
mod stream;

pub use abi::{Direction, HostFunction, IpcHandle};
pub use device::{Current, Device};
pub use fold::{Fold, Parts};
pub use guard::{Check, GuardKernels, Role, Stamp, Token, TokenSpec};
pub use kit::{HAS_NCCL, feature_of, has_card, is_built};
pub use memory::{DeviceMemory, Pinned};
pub use module::{Argument, Kernel, Loader, Module};
pub use pointers::Whereabouts;
pub use runtime::Runtime;
pub use stream::{Event, OwnedStream};
