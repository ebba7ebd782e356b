//! Collective and point-to-point communication between processes or threads, on CPUs and GPUs.
//!
//! This crate is the Rust API of InfiniCCL. It does the job of NCCL or of MPI's collectives: a
//! parallel program calls all-reduce, broadcast, all-gather and the like, and the library moves the
//! data through shared memory, TCP, libfabric, MPI or a GPU vendor's library. The same program runs
//! on CPUs, on one vendor's GPUs, or on a mix of them.
//!
//! ```
//! use comm::{Communicator, ReduceOp};
//!
//! // Connect to the other processes of the job. Without a launcher, this is the only one.
//! let world = Communicator::world()?;
//!
//! // Every process ends up with the sum of all their vectors.
//! let mut gradient = vec![1.0_f32; 1024];
//! world.all_reduce_in_place(&mut gradient, ReduceOp::Sum)?;
//! assert_eq!(gradient[0], world.size() as f32);
//! # Ok::<(), comm::Error>(())
//! ```
//!
//! Start several copies of the program with `icclrun -n 4`, `mpirun`, `srun` or `torchrun`. Each copy is
//! a *rank*, and a *communicator* is a set of ranks that are numbered from 0. A *collective* is an
//! operation that every rank of a communicator calls, in the same order.
//!
//! # Where to find things
//!
//! The search box also knows NCCL's, MPI's and OpenSHMEM's names, such as `ncclAllReduce`,
//! `MPI_Isend` and `shmem_put`.
//!
//! | To do this | Use |
//! |---|---|
//! | Create a communicator | [`Communicator::world`], [`Communicator::join`], [`Communicator::threads`]; [`Config`] for options |
//! | Reduce, broadcast, gather, scatter or exchange data | The [collectives](Communicator#collectives); [`Blocks`] for counts and displacements |
//! | Gather inputs whose lengths only their senders know | [`Communicator::all_gather_vec`], [`Communicator::gather_vec`] |
//! | Send structs, `bool`s or single values | [`Plain`], [`Data`] |
//! | Sum with a weight for each rank | [`Call::scaled`], [`Scale`] |
//! | Send from one rank to another | The [point-to-point operations](Communicator#point-to-point) |
//! | Receive a message of unknown length or tag | [`Communicator::recv_vec`], [`Communicator::recv_up_to`], [`Communicator::probe`] |
//! | Overlap communication with computation | [`op`], [`Communicator::start`], [`Request`] |
//! | Wait with a timeout, for several calls, or in async code | [`Request::wait_timeout`], [`wait_any`], [`wait_all`], [`.await`](Request#awaiting) |
//! | Run several calls at once | [`Group`] |
//! | Work with a subset of the ranks | [`Communicator::split`], [`Communicator::split_by_host`] |
//! | Use GPU memory | [`Device`], [`DeviceBuffer`], [`Call::on`] |
//! | Handle a timeout or the loss of a rank | [`Error`], [`Communicator::set_timeout`], [`Communicator::recover`] |
//! | Add processes to a running job, or merge two jobs | [`Communicator::grow`], [`Communicator::merge`], [`Member`] |
//! | Put, get and update remote memory | [`rma`] |
//! | Route tokens in a mixture-of-experts model | [`experts`], [`permute`] |
//!
//! # Three ways to make a call
//!
//! Every operation is a method of [`Communicator`], which borrows its buffers and blocks. It is
//! also a function in [`op`], which returns a [`Call`]. You can [`start`](Communicator::start) a
//! call and wait for it later, or add it to a [`Group`] of calls that run concurrently.
//!
//! # GPUs and other devices
//!
//! If the crate is built with a vendor's cargo feature and that vendor's hardware is present, each
//! rank uses one [`Device`]. The same calls then accept device memory: a [`DeviceBuffer`], a cudarc
//! slice or a [`RawBuffer`]. Such a call is enqueued on a stream and returns at once, and
//! [`Communicator::synchronize`] reports its outcome. Ranks with different vendors' devices, and
//! ranks with no device, can share a communicator.
//!
//! # Cargo features
//!
//! No feature is on by default. Without any, ranks communicate through shared memory and TCP.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda`, `nccl` | NVIDIA GPUs, without and with NCCL |
//! | `rocm`, `ascend`, `cambricon`, `hygon`, `iluvatar`, `metax`, `moore`, `thead` | Other vendors' devices |
//! | `all-devices` | All of the above. Vendors' libraries are loaded at run time, so no SDK is needed to build |
//! | `ofi` | libfabric, for RDMA networks such as InfiniBand. It is loaded at run time |
//! | `mpi` | MPI as a transport and as a backend. Building needs an MPI and libclang |
//! | `logging` | `init_logging`, for programs without a `tracing` subscriber of their own |
//!
//! # What you can rely on
//!
//! - **Reductions are deterministic.** Each element of a result depends only on its inputs and on
//!   which ranks share a host. It does not depend on the length, the algorithm, the CPU or the run.
//!   Where a vendor's library would do the arithmetic, this requires [`Config::reproducible`].
//! - **Calls fail instead of hanging.** Every wait has a timeout, the death of a rank is detected
//!   at once, and calls whose arguments disagree are never matched. The [`Error`] names the rank to
//!   look at, which is called the *culprit*.
//! - **Arguments are checked first.** An invalid argument is rejected before anything is sent. The
//!   call does not count in the sequence of collectives, so it can be corrected and repeated.
//! - **The first failure is permanent.** Every later call on the communicator returns it, and the
//!   buffers of unfinished calls are not accessed again, except by work that is already on a
//!   stream. In host memory, the output of such a call is unspecified. On a device it is
//!   *poisoned*: filled with 0xFF bytes, which read as NaN, before the stream continues.

mod bools;
mod buffer;
mod call;
mod collectives;
mod communicator;
mod config;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod device_buffer;
mod element;
pub mod experts;
mod gather_vec;
mod group;
mod host_buffer;
mod indexed;
mod local_exec;
#[cfg(feature = "logging")]
mod logging;
mod member;
mod memory;
mod merge;
pub mod op;
pub mod permute;
mod placement;
mod point_to_point;
mod process_info;
mod providers;
mod recovery;
mod rejoin;
mod request;
pub mod rma;
mod scale;
mod scans;
mod split;
mod stable_box;
mod trace;
mod validate;
mod vec_output;
mod wait;
mod world;

pub use buffer::{Buffer, BufferMut, Data, DataMut, RawBuffer, Untyped};
pub use call::{Call, Receipt};
pub use communicator::Communicator;
pub use config::Config;
#[cfg(feature = "cuda")]
pub use cudarc;
pub use device::Device;
pub use device_buffer::DeviceBuffer;
pub use element::{Element, Plain};
pub use group::{Group, GroupBuffers};
pub use half::{bf16, f16};
pub use host_buffer::HostBuffer;
#[doc(hidden)]
pub use iccl_core::nccl_variables::follow_nccl_variables;
pub use iccl_core::{
    Blocks, DataType, Envelope, Error, ErrorKind, Memory, ReduceOp, Result, Stream, Vendor, f8e4m3,
    f8e5m2,
};
pub use indexed::Indexed;
#[cfg(feature = "logging")]
pub use logging::{ByDefault, init_logging, init_logging_or};
pub use member::{Member, MemberHandle};
pub use recovery::Recovery;
#[doc(hidden)]
pub use request::Contents;
pub use request::{Failed, Request};
pub use scale::Scale;
#[doc(hidden)]
pub use wait::Wait;
pub use wait::{Waitable, wait_all, wait_any};
pub use world::{UniqueId, World};
