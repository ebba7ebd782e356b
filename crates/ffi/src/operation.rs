//! The common path from an operation's C arguments to a call of `comm`.

use std::ffi::c_void;

use comm::{Call, Communicator, DataType, Envelope, RawBuffer, Stream};

use crate::arguments::Out;
use crate::error::{CError, Outcome};
use crate::handles::Handle;
use crate::recording;

/// A library's enum of element types.
pub trait DataTypeCode: Copy {
    /// Returns the type that this stands for.
    fn check(self) -> Outcome<DataType>;
}

/// The length and type of a buffer, or of one rank's block.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The name of the argument that gives the count.
    pub name: &'static str,
    /// The number of elements.
    pub count: usize,
    dtype: DataType,
}

impl Shape {
    /// Describes `count` elements. Errors refer to the count as the argument `name`.
    #[inline]
    pub fn new(name: &'static str, count: usize, dtype: impl DataTypeCode) -> Outcome<Self> {
        Self { name, count, dtype: dtype.check()? }.times(1)
    }

    /// Returns the shape of a buffer that has a block of this shape for each rank.
    #[inline]
    pub fn per_rank(self, comm: &Communicator) -> Outcome<Self> {
        self.times(comm.size())
    }

    #[inline]
    fn times(self, blocks: usize) -> Outcome<Self> {
        let Self { name, count, dtype } = self;
        if count.checked_mul(blocks * dtype.size()).is_none_or(|bytes| bytes > isize::MAX as usize)
        {
            let each = if blocks == 1 { "" } else { " for each rank" };
            let problem = format_args!("asks for {count} x {dtype}{each}, whose bytes overflow");
            return Err(CError::argument(name, problem));
        }
        Ok(Self { count: count * blocks, ..self })
    }

    /// Returns the buffer of this shape at `address`.
    ///
    /// # Safety
    ///
    /// As for [`RawBuffer::new`].
    #[inline]
    pub unsafe fn at(self, address: *const c_void) -> RawBuffer {
        // SAFETY: the caller keeps `self.count` elements at `address` valid while calls use them.
        unsafe { RawBuffer::new(address.cast_mut(), self.count, self.dtype) }
    }
}

/// A call and, if it returns an envelope, what to do with that.
pub struct Operation<B> {
    /// The call.
    pub call: Call<B>,
    /// `None` unless the call's [`comm::Receipt`] has an envelope.
    pub envelope: Option<EnvelopeOut>,
}

/// Stores a message's envelope, or a part of it, in the caller's output parameter.
pub struct EnvelopeOut(Box<dyn FnOnce(&Envelope) + Send>);

impl EnvelopeOut {
    /// Will store what `convert` makes of the envelope in the argument `name`, unless that is null.
    ///
    /// # Safety
    ///
    /// As for [`Out::new`].
    pub unsafe fn new<T: 'static>(
        name: &str,
        pointer: *mut T,
        convert: fn(&Envelope) -> T,
    ) -> Outcome<Self> {
        if pointer.is_null() {
            return Ok(Self(Box::new(|_| ())));
        }
        // SAFETY: the caller keeps `pointer` writable for as long as the result, which owns `out`.
        let out = unsafe { Out::new(name, pointer) }?;
        Ok(Self(Box::new(move |envelope| out.set(convert(envelope)))))
    }

    /// Stores the envelopes of a [`comm::Receipt`].
    #[inline]
    pub(crate) fn store_all(outs: impl IntoIterator<Item = Self>, envelopes: &[Envelope]) {
        outs.into_iter().zip(envelopes).for_each(|(Self(store), envelope)| store(envelope));
    }
}

impl<B> From<Call<B>> for Operation<B> {
    #[inline]
    fn from(call: Call<B>) -> Self {
        Self { call, envelope: None }
    }
}

/// Runs `operation` on `comm`, whose handle is `handle`, or adds it to this thread's open group.
#[inline(always)]
pub fn run_or_record<B: Send + 'static>(
    handle: Handle,
    comm: &Communicator,
    Operation { call, envelope }: Operation<B>,
    stream: Stream,
) -> Outcome {
    let call = call.on(stream);
    if recording::is_open() {
        return recording::add(handle, comm, Operation { call, envelope });
    }
    EnvelopeOut::store_all(envelope, comm.run(call)?.envelopes());
    Ok(())
}
