//! Owning wrappers of libfabric's objects, which close them on drop.

mod buffer;
mod domain;
mod fid;
mod library;
mod pages;
mod parameters;
mod provider;
mod queue;
mod selection;
mod sockets;
mod sys;
mod verbs;
mod work_request;

pub(crate) use buffer::Buffer;
pub(crate) use domain::{Access, Domain, Name, Peer, Registration};
pub(crate) use pages::{Pages, lockable_bytes};
pub(crate) use provider::{Provider, Purpose};
pub(crate) use queue::{Completion, Queue, Role};
pub(crate) use selection::{check_default, survey};
pub(crate) use work_request::{Remote, WorkRequest};
