//! Windows, and the one-sided operations on them, in their communicator's default context.

mod registry;
mod word;

use std::sync::{Arc, Mutex};

use comm::rma::{self, Context, Place, Transfer};
use comm::{Failed, RawBuffer};
use iccl_core::{ErrorDetail, lock};
use pyo3::prelude::*;

pub(crate) use self::registry::Windows;
use self::word::{Word, atomic_of, compare_of, signal_of, with_word, word_of};
use crate::array::Array;
use crate::communicator::Communicator;
use crate::error::{OrRaise, raise_as, reject, unsigned};
use crate::memory::Memory;
use crate::shared::SharedComm;
use crate::waiting::wait_interruptibly;

/// An argument that is converted by hand, so that its error names it.
type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Window {
    /// `None` once it is closed. A call has a clone, so another thread may close it meanwhile.
    open: Mutex<Option<Arc<Open>>>,
    /// The size of each rank's part.
    #[pyo3(get)]
    sizes: Vec<usize>,
}

// The fields must be dropped in this order.
struct Open {
    window: Arc<rma::Window>,
    context: Context,
    shared: Arc<SharedComm>,
}

#[pymethods]
impl Window {
    #[new]
    fn new(comm: &Communicator, size: &Any<'_>) -> PyResult<Self> {
        let (py, size, shared) = (size.py(), unsigned("size", size)?, comm.shared()?);
        let comm = &shared.comm;
        let context = Context::default_of(comm).or_raise()?;
        shared.windows.release_unused(py, comm)?;
        let window = wait_interruptibly(py, comm, None, || rma::Window::new(comm, size))?;
        let window = Arc::new(window.map_err(|error| raise_as(&error, |_| Some("size")))?);
        shared.windows.add(Arc::clone(&window));
        let sizes = (0..comm.size()).filter_map(|rank| window.bytes(rank)).collect();
        Ok(Self { open: Mutex::new(Some(Arc::new(Open { window, context, shared }))), sizes })
    }

    /// This rank's part, which may outlive the window.
    fn part(&self) -> PyResult<Memory> {
        let Open { window, shared, .. } = &*self.open()?;
        // This rejects a forked child, whose parent could free the part under the new view.
        window.read(0, &mut [0_u8; 0][..]).or_raise()?;
        let (address, size) = (window.as_mut_ptr().cast(), self.sizes[shared.comm.rank()]);
        // SAFETY: the window has allocated and zeroed its part, which the guard keeps mapped. The
        // library only copies from and to it, and allows for other writers.
        Ok(unsafe { Memory::new(address, size, window.keep_memory()) })
    }

    /// `signal` is its offset, its operator and its value.
    fn put(
        &self,
        input: Bound<'_, Array>,
        peer: &Any<'_>,
        offset: &Any<'_>,
        signal: Option<(Any<'_>, Any<'_>, Any<'_>)>,
        is_blocking: bool,
    ) -> PyResult<()> {
        let open = self.open()?;
        let (context, target) = (&open.context, open.place(peer, "offset", offset)?);
        let signal = match &signal {
            Some((at, op, value)) => Some((open.place(peer, "signal", at)?, signal_of(op, value)?)),
            None => None,
        };
        let start = |buffer| match signal {
            Some((word, signal)) => context.start_put_signal(buffer, target, word, signal),
            None => context.start_put(buffer, target),
        };
        // SAFETY: a put only reads its buffer.
        unsafe { open.transfer(input, is_blocking, start) }
    }

    fn get(
        &self,
        output: Bound<'_, Array>,
        peer: &Any<'_>,
        offset: &Any<'_>,
        is_blocking: bool,
    ) -> PyResult<()> {
        let open = self.open()?;
        let source = open.place(peer, "offset", offset)?;
        output.get().check_writable()?;
        // SAFETY: `output` is writable.
        unsafe { open.transfer(output, is_blocking, |it| open.context.start_get(source, it)) }
    }

    /// Returns the word's previous value if `fetches` is set, and otherwise 0.
    #[allow(clippy::too_many_arguments, reason = "they are the Python method's")]
    fn atomic(
        &self,
        peer: &Any<'_>,
        offset: &Any<'_>,
        op: &Any<'_>,
        value: &Any<'_>,
        expected: &Any<'_>,
        dtype: &str,
        fetches: bool,
    ) -> PyResult<i128> {
        let open = self.open()?;
        let (context, target) = (&open.context, open.place(peer, "offset", offset)?);
        with_word!(dtype, W, {
            let atomic = atomic_of::<W>(op, value, expected)?;
            open.run(peer.py(), "offset", || match fetches {
                true => context.fetch(target, atomic).map(W::widen),
                false => context.update(target, atomic).map(|()| 0),
            })
        })
    }

    fn load(&self, offset: &Any<'_>, dtype: &str) -> PyResult<i128> {
        let (open, offset) = (self.open()?, unsigned("offset", offset)?);
        with_word!(dtype, W, open.window.load::<W>(offset).map(W::widen).or_raise())
    }

    fn wait(
        &self,
        offset: &Any<'_>,
        compare: &Any<'_>,
        value: &Any<'_>,
        dtype: &str,
    ) -> PyResult<i128> {
        let (py, open) = (offset.py(), self.open()?);
        let (offset, compare) = (unsigned("offset", offset)?, compare_of(compare)?);
        with_word!(dtype, W, {
            let value = word_of::<W>("value", value)?;
            open.run(py, "offset", || open.window.wait(offset, compare, value).map(W::widen))
        })
    }

    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.open()?;
        py.detach(|| open.context.fence()).or_raise()
    }

    fn quiet(&self, py: Python<'_>) -> PyResult<()> {
        let Open { context, shared, .. } = &*self.open()?;
        let outcome = wait_interruptibly(py, &shared.comm, None, || context.quiet());
        shared.windows.reap_transfers(py);
        outcome?.or_raise()
    }

    /// Without `is_collective`, this does no more than the garbage collector would.
    fn close(&self, py: Python<'_>, is_collective: bool) -> PyResult<()> {
        let Some(open) = lock(&self.open).take() else { return Ok(()) };
        let shared = Arc::clone(&open.shared);
        drop(open);
        let outcome = is_collective.then(|| shared.windows.release_unused(py, &shared.comm));
        // This is the communicator's last handle if that was closed first.
        py.detach(|| drop(shared));
        outcome.unwrap_or(Ok(()))
    }
}

impl Window {
    fn open(&self) -> PyResult<Arc<Open>> {
        let open = lock(&self.open).clone();
        open.ok_or_else(|| ErrorDetail::Usage("the window is closed".into()).into()).or_raise()
    }
}

impl Open {
    /// Returns the place at `offset`, which is the argument `name`, in the part of `peer`.
    fn place(&self, peer: &Any<'_>, name: &str, offset: &Any<'_>) -> PyResult<Place<'_>> {
        let (peer, size) = (unsigned::<usize>("peer", peer)?, self.shared.comm.size());
        if peer >= size {
            return Err(reject("peer", format!("is {peer}, but the ranks are 0 to {}", size - 1)));
        }
        Ok(self.window.at(peer, unsigned(name, offset)?))
    }

    /// Runs an operation. If its place is invalid, the error is about the argument `name`.
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        name: &str,
        operation: impl FnOnce() -> comm::Result<T> + Send,
    ) -> PyResult<T> {
        wait_interruptibly(py, &self.shared.comm, None, operation)?.map_err(|error| {
            raise_as(&error, |argument| Some(if argument == "word" { "signal" } else { name }))
        })
    }

    /// Calls `start` on the memory of `array`, and keeps that alive until the transfer has ended.
    ///
    /// # Safety
    ///
    /// The transfer writes to its buffer only if `array` is writable.
    unsafe fn transfer(
        &self,
        array: Bound<'_, Array>,
        is_blocking: bool,
        start: impl FnOnce(RawBuffer) -> Result<Transfer<RawBuffer>, Failed<RawBuffer>> + Send,
    ) -> PyResult<()> {
        let (py, windows) = (array.py(), &self.shared.windows);
        windows.reap_transfers(py);
        // SAFETY: the caller respects a read-only array. `array` outlives a transfer that ends here,
        // and `add_transfer` keeps it for any other.
        let buffer = unsafe { array.get().buffer(self.shared.comm.device()) }?;
        let mut in_flight = None;
        let outcome = self.run(py, &array.get().name, || {
            let transfer = start(buffer)?;
            if is_blocking || transfer.is_done() {
                transfer.wait()?;
            } else {
                in_flight = Some(transfer);
            }
            Ok(())
        });
        if let Some(transfer) = in_flight {
            windows.add_transfer(transfer, array.unbind());
        }
        outcome
    }
}
