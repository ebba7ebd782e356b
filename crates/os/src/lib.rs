//! The operating-system layer: threads, signals, forks, exit handlers, sockets and back-off.
//!
//! The library runs inside somebody else's program. The wrappers here keep it from taking that
//! program's signals, from leaking sockets into its forked children, and from losing data at exit.
//!
//! This crate is internal.

mod backoff;
mod close_on_fork;
pub mod debug_file;
pub mod idle;
mod keepalive_timer;
pub mod loader;
pub mod process;
pub mod procfs;
mod random;
mod socket;
mod tcp_info;
mod timeout;
mod waker;

pub use backoff::Backoff;
pub use keepalive_timer::KeepaliveTimer;
pub use random::random;
pub use socket::{Socket, SocketAddress, is_out_of_resources, poll_until, retry};
pub use tcp_info::{TcpFlow, TcpState, max_tcp_window};
pub use timeout::{BlockingCall, run_with_deadline};
pub use waker::Waker;
