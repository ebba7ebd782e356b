//! A buffer of a local step, and the checks that do not depend on its memory type.

use std::ptr::{NonNull, null_mut};

use iccl_backend::DeviceOutput;
use iccl_core::{DataType, ErrorDetail, Result};

use crate::buffer::{Region, sealed};
use crate::element::{Class, type_name};

/// A borrowed buffer, of which a call uses the first `count` elements.
pub(crate) struct Argument<'a> {
    pub name: &'static str,
    pub(super) region: Region,
    count: usize,
    /// The address to pass on, or null if `count` is 0. It is computed in advance because the
    /// compiler would otherwise test the count even of an absent argument, which valgrind reports
    /// in users' programs.
    address: *mut u8,
    expected_dtype: DataType,
    borrow: Borrow<'a>,
}

/// Keeps the buffer borrowed, and refers to it if it tracks its uses on a stream.
enum Borrow<'a> {
    Input(Option<&'a dyn sealed::Read>),
    /// A `&'a mut` would keep callers from shortening `'a`.
    Output(Option<NonNull<dyn sealed::Write + 'a>>),
}

impl<'a> Argument<'a> {
    /// Creates an input. A `count` that overflowed may be given as `usize::MAX`.
    pub(crate) fn input(
        name: &'static str,
        buffer: &'a (impl sealed::Read + ?Sized),
        count: usize,
    ) -> Self {
        Self::new(name, buffer.region(), Borrow::Input(buffer.tracked()), count)
    }

    /// Creates an output, all of whose `count` elements the step writes.
    pub(crate) fn output(
        name: &'static str,
        buffer: &'a mut (impl sealed::Write + ?Sized),
        count: usize,
    ) -> Self {
        Self::new(
            name,
            buffer.region_mut(),
            Borrow::Output(buffer.tracked_mut().map(NonNull::from)),
            count,
        )
    }

    fn new(name: &'static str, region: Region, borrow: Borrow<'a>, count: usize) -> Self {
        let address = if count == 0 { null_mut() } else { region.address };
        Self { name, region, count, address, expected_dtype: region.dtype, borrow }
    }

    /// Requires the buffer's elements to be of `dtype`.
    pub(crate) fn of(self, dtype: DataType) -> Self {
        Self { expected_dtype: dtype, ..self }
    }

    pub(crate) fn dtype(&self) -> DataType {
        self.region.dtype
    }

    pub(super) fn is_written(&self) -> bool {
        matches!(self.borrow, Borrow::Output(_))
    }

    pub(super) fn bytes(&self) -> usize {
        self.count.saturating_mul(self.dtype().size())
    }

    /// Returns the buffer's address, or null if none of it is used.
    pub(super) fn address(&self) -> *mut u8 {
        self.address
    }

    /// Returns the range that the step writes, if this is an output.
    pub(super) fn as_output(&self) -> Option<DeviceOutput> {
        let (address, len) = (self.address().addr(), self.bytes());
        (self.is_written() && len > 0).then(|| DeviceOutput { address, len, dtype: self.dtype() })
    }

    /// If the buffer has a stream of its own, records the end of that stream as its latest use.
    pub(super) fn mark_use(&mut self) {
        match &mut self.borrow {
            Borrow::Input(Some(buffer)) => _ = buffer.region(),
            // SAFETY: `Self::output` made the pointer from an exclusive borrow that lasts for `'a`.
            Borrow::Output(Some(buffer)) => _ = unsafe { buffer.as_mut() }.region_mut(),
            Borrow::Input(None) | Borrow::Output(None) => {}
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let (Region { address, len, dtype, class, .. }, count) = (self.region, self.count);
        // A step may write any byte, but can read a mask of `bool`s as one of `u8`s.
        let is_mask = class == Class::Bool && !self.is_written();
        let problem = if class != Class::Number && !is_mask {
            format!("holds {}, but must hold numbers", type_name((dtype, class)))
        } else if dtype != self.expected_dtype {
            format!("holds {dtype}, but must hold {}", self.expected_dtype)
        } else if self.bytes() > isize::MAX as usize
            || address.addr().checked_add(self.bytes()).is_none()
        {
            "would need more bytes than there are addresses".into()
        } else if len < count {
            format!("has {len} elements, but needs {count}")
        } else if address.is_null() && count > 0 {
            "is null".into()
        } else {
            return Ok(());
        };
        Err(ErrorDetail::argument(self.name, problem))
    }

    /// Rejects an output that overlaps `other`. Both must have passed [`Self::check`], and must
    /// have the same memory type.
    pub(super) fn check_disjoint(&self, other: &Self) -> Result<()> {
        let [(start, end), (other_start, other_end)] =
            [self, other].map(|it| (it.address().addr(), it.address().addr() + it.bytes()));
        if self.is_written() && start < other_end && other_start < end {
            return Err(ErrorDetail::argument(self.name, format!("overlaps `{}`", other.name)));
        }
        Ok(())
    }
}
