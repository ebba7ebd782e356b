//! The extension module `infiniccl._native`, on which the package in `python/infiniccl` is built.
//!
//! Nothing here is public. `_native.pyi` has the signatures.
#![cfg(feature = "extension")]

mod array;
mod buffer;
mod call;
mod communicator;
mod dlpack;
mod element;
mod envelope;
mod error;
mod experts;
mod fast_path;
mod fastcall;
mod host_buffer;
mod inbox;
mod member;
mod memory;
mod numpy;
mod objects;
mod options;
mod rejoin;
mod request;
mod scale;
mod shared;
mod side_stream;
mod store;
mod tensor_op;
mod timeout;
mod torch;
mod view;
mod waiting;
mod watching;
mod window;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::array::Array;
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::communicator::Communicator;
    #[pymodule_export]
    use crate::envelope::Envelope;
    use crate::error::OrRaise;
    #[pymodule_export]
    use crate::experts::{ExpertGroup, Plan};
    #[pymodule_export]
    use crate::fast_path::fast_method;
    #[pymodule_export]
    use crate::host_buffer::host_buffer;
    #[pymodule_export]
    use crate::inbox::Inbox;
    #[pymodule_export]
    use crate::member::{Member, grow, merge};
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::objects::ObjectCall;
    #[pymodule_export]
    use crate::options::Options;
    #[pymodule_export]
    use crate::rejoin::rejoin;
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::side_stream::{Enqueued, SideStream};
    #[pymodule_export]
    use crate::tensor_op::TensorOp;
    #[pymodule_export]
    use crate::timeout::CallTimeout;
    #[pymodule_export]
    use crate::watching::{Notifier, Watch, wait_all, wait_any};
    #[pymodule_export]
    use crate::window::Window;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn unique_id() -> PyResult<[u8; comm::UniqueId::BYTES]> {
        comm::init_logging_or(comm::ByDefault::Warnings).or_raise()?;
        Ok(comm::UniqueId::new().or_raise()?.to_bytes())
    }

    #[pyfunction]
    fn vendor_in_use(py: Python<'_>) -> Option<&'static str> {
        py.detach(|| Some(iccl_device::Runtime::in_use()?.vendor().name()))
    }

    #[pyfunction]
    fn replaced_backends() -> PyResult<Vec<&'static str>> {
        iccl_cli::replaced_backends().or_raise()
    }

    #[pyfunction]
    fn drop_in_path() -> PyResult<OsString> {
        comm::init_logging_or(comm::ByDefault::Warnings).or_raise()?;
        Ok(iccl_cli::drop_in_path().or_raise()?.into())
    }

    #[pyfunction]
    fn log(message: &str, is_warning: bool) -> PyResult<()> {
        comm::init_logging_or(comm::ByDefault::Warnings).or_raise()?;
        if is_warning {
            tracing::warn!("{message}");
        } else {
            tracing::info!("{message}");
        }
        Ok(())
    }

    #[pyfunction]
    fn deliver(py: Python<'_>) {
        py.detach(iccl_os::process::drain_all);
    }

    #[pyfunction]
    fn icclrun(words: Vec<OsString>) -> u8 {
        iccl_cli::icclrun(&words)
    }

    #[pyfunction]
    fn iccl_bench(words: Vec<OsString>) -> u8 {
        iccl_cli::iccl_bench(&words)
    }

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        iccl_os::idle::set_interrupt_hook(crate::waiting::check_interrupt);
        Ok(())
    }
}
