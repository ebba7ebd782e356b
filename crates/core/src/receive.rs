//! Receives that do not know their message's tag or length, and probes.

use crate::{DataType, ErrorDetail, Layout, Op, OpKind, Result, Signature};

/// What is known of a message besides its elements.
#[doc(alias("MPI_Status", "Status", "MPI_Get_count"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The rank that sent it.
    pub sender: usize,
    /// The tag that it was sent with.
    pub tag: u32,
    /// The number of its elements. For records of 4 KiB or more, it is the number of their bytes.
    pub len: usize,
    /// The type of its elements. For `bool`s and records, it is `u8`.
    pub dtype: DataType,
    #[doc(hidden)]
    pub layout: Layout,
}

impl Envelope {
    /// What stands in for the envelope of a receive that has not been matched.
    #[doc(hidden)]
    pub const UNMATCHED: Self =
        Self { sender: 0, tag: 0, len: 0, dtype: DataType::U8, layout: Layout(0) };

    /// The size of the message's elements in bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count().saturating_mul(self.dtype.size())
    }

    /// The message's length as an [`Op`] counts it.
    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.len.saturating_mul(self.layout.unit())
    }
}

/// Which messages a receive accepts. Every other operation has [`Self::STRICT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Accepts {
    /// Whether it matches any tag of the program's. [`Op::tag`] is then 0.
    pub any_tag: bool,
    /// How the message must relate to the output.
    pub fit: Fit,
}

/// How a message must relate to the output of its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It has the output's type and length.
    Exact,
    /// It has the output's type, and is no longer. The rest of the output is left as it is.
    UpTo,
    /// It has the output's type, and an [`Allocator`] makes the output once it is matched.
    AnyLength,
    /// Like [`Self::AnyLength`], but it may have any type.
    AnyType,
    /// There is no output, and the message stays for a later receive.
    Probe,
}

impl Accepts {
    /// Only a message with the receive's tag, type and length.
    pub const STRICT: Self = Self { any_tag: false, fit: Fit::Exact };

    /// Whether this is [`Self::STRICT`].
    #[inline(always)]
    pub fn is_strict(self) -> bool {
        self == Self::STRICT
    }

    /// Whether the receive has an [`Allocator`].
    #[inline(always)]
    pub fn allocates(self) -> bool {
        matches!(self.fit, Fit::AnyLength | Fit::AnyType)
    }
}

/// Makes the output of a receive, once the length of its message is known.
///
/// Such a receive has the count 0 until then. Its input's address is that of a `'static` allocator,
/// and its output's is the `owner`, such as a `Vec`, which is lent to it as a buffer would be.
pub struct Allocator {
    /// Makes `owner` hold `bytes` initialized bytes, and returns their address. It returns `None` if
    /// there is no memory. It runs on whichever thread polls the engine, which is locked meanwhile.
    pub allocate: unsafe fn(owner: *mut u8, bytes: usize) -> Option<*mut u8>,
}

impl Op {
    /// Whether this is a receive whose [`Envelope`] its batch returns.
    #[inline]
    pub fn returns_envelope(&self) -> bool {
        self.kind == OpKind::Recv && (self.peer.is_none() || !self.accepts.is_strict())
    }

    /// Whether this receive's output suits the message of `envelope`.
    pub fn fits(&self, envelope: &Envelope) -> bool {
        match self.accepts.fit {
            Fit::Exact => envelope.dtype == self.dtype && envelope.count() == self.count,
            Fit::UpTo => envelope.dtype == self.dtype && envelope.count() <= self.count,
            Fit::AnyLength => envelope.dtype == self.dtype,
            Fit::AnyType => true,
            Fit::Probe => false,
        }
    }

    /// Turns this receive into a strict one for the message of `envelope`.
    ///
    /// # Safety
    ///
    /// The message [fits](Self::fits), and the receive's output is lent to the caller.
    pub unsafe fn narrow_to(&mut self, envelope: &Envelope) -> Result<()> {
        if self.accepts.allocates() {
            let (bytes, sender) = (envelope.bytes(), envelope.sender);
            // SAFETY: the input of such a receive points to an allocator that is never freed, and its
            // output to the owner for which that was made, which the caller may use.
            let output = unsafe {
                ((*self.input.address.cast::<Allocator>()).allocate)(self.output.address, bytes)
            };
            self.output.address = output.ok_or_else(|| ErrorDetail::System {
                action: format!("allocate {bytes} bytes for a message from rank {sender}"),
                cause: "out of memory".into(),
            })?;
        }
        (self.tag, self.count, self.dtype) = (envelope.tag, envelope.count(), envelope.dtype);
        self.accepts = Accepts::STRICT;
        Ok(())
    }

    /// The name of the function that makes this call.
    pub fn name(&self) -> &'static str {
        match self.accepts.fit {
            Fit::Exact | Fit::AnyType => self.kind.name(),
            Fit::UpTo => "recv_up_to",
            Fit::AnyLength if self.layout == Layout::OBJECT => "recv_object",
            Fit::AnyLength => "recv_vec",
            Fit::Probe => "probe",
        }
    }

    /// This call as errors and reports show it, such as `recv_up_to(8 x u8, any tag)`.
    pub fn describe(&self) -> String {
        if self.accepts.is_strict() {
            return Signature::for_display(self).to_string();
        }
        let output = match self.accepts.fit {
            Fit::Exact | Fit::UpTo => format!("{} x {}{}, ", self.count, self.dtype, self.layout),
            Fit::AnyLength => format!("{}{}, ", self.dtype, self.layout),
            Fit::AnyType => "any type, ".into(),
            Fit::Probe => String::new(),
        };
        let tag = if self.accepts.any_tag { "any tag".into() } else { format!("tag {}", self.tag) };
        format!("{}({output}{tag})", self.name())
    }
}
