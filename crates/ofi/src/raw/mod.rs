//! Owning wrappers of libfabric's objects, which close them on drop.

mod buffer;
mod domain;
mod fid;
mod library;
mod pages;
mod provider;
mod queue;
mod sockets;
mod sys;
mod work_request;

pub(crate) use buffer::Buffer;
pub(crate) use domain::{Access, Domain, Name, Peer, Registration};
pub(crate) use pages::Pages;
pub(crate) use provider::{Provider, Purpose};
pub(crate) use queue::{Completion, Queue, Role};
pub(crate) use work_request::{Remote, WorkRequest};
