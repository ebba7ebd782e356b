//! The types that every part of the library shares, and the traits that connect the parts.
//!
//! A backend runs operations, each described by an [`Op`]. The native engine moves bytes
//! through a [`transport::Transport`], reaches remote memory through an [`rma::RmaTransport`], and
//! can hand its collectives to another library through [`CollOffload`].
//!
//! A *node* is a set of ranks that share memory, which is usually a machine. *Host* means the CPU
//! side, as opposed to a device.
//!
//! This crate is internal. Only what `comm` re-exports is public API.

mod agreement;
mod blocks;
pub mod clock;
mod error;
mod expert_tag;
mod fp8;
mod identity;
mod layout;
mod name_list;
pub mod nccl_variables;
mod network_path;
mod offer;
mod offload;
mod op;
mod receive;
mod request;
pub mod rma;
mod scale;
mod scaled_rounds;
mod segments;
pub mod settings;
mod signature;
mod sync;
mod timeout;
mod topology;
pub mod transport;
mod types;
mod variables;
mod vendor;
mod watcher;

pub use agreement::check_agreement;
pub use blocks::Blocks;
pub use error::{Context, Error, ErrorDetail, ErrorKind, RankList, Result};
pub use expert_tag::ExpertTag;
pub use fp8::{f8e4m3, f8e5m2};
pub use layout::Layout;
pub use name_list::NameList;
pub use network_path::NetworkPath;
pub use offer::{Note, Offer, OfferState};
pub use offload::{CollOffload, OpProgress};
pub use op::{Extent, Memory, Op, OpKind, Operand, Stream};
pub use receive::{Accepts, Allocator, Envelope, Fit};
pub use request::{Envelopes, RequestId};
pub use scale::{RawScale, ScaleSource};
pub use scaled_rounds::{Conversion, ScaledRound, ScaledRounds};
pub use settings::Settings;
pub use signature::Signature;
pub use sync::lock;
pub use timeout::{CallTimeout, check_timeout};
pub use topology::Topology;
pub use types::{DataType, ReduceOp};
pub use vendor::{PerVendor, Vendor};
pub use watcher::Watcher;

/// The maximum number of ranks in a communicator. A sum of 16-bit integers over this many ranks
/// still fits in 32 bits.
pub const MAX_RANKS: usize = 1 << 16;

/// The maximum number of calls in a group, and of calls that one rank has outstanding on a
/// communicator.
pub const MAX_CALLS: usize = 1 << 20;
