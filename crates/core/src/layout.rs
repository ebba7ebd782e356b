//! What the ranks of a call must agree on about its elements, beyond their [`DataType`](crate::DataType).

use std::fmt;

/// How the program interprets the elements that a call moves. It changes nothing about what is
/// sent, but is part of the call's [`Signature`](crate::Signature), so ranks that would read the
/// same bytes differently get an error.
///
/// The default is for elements that are just what their data type says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout(pub(crate) u16);

/// Smaller values are the size of a record. From here on, they are a digest of it.
const FIRST_DIGEST: u16 = 0x1000;

/// The number of digests. It is prime, so that sizes which are powers of two get different ones.
const DIGESTS: usize = 4093;

impl Layout {
    /// The lengths that ranks exchange before a gather whose receivers do not know them.
    pub const LENGTHS: Self = Self(u16::MAX);

    /// Bytes that make up *records*: elements of `size` bytes whose type the library does not know.
    #[inline]
    pub const fn of_records(size: usize) -> Self {
        let is_small = size < FIRST_DIGEST as usize;
        Self(if is_small { size as u16 } else { FIRST_DIGEST + (size % DIGESTS) as u16 })
    }

    /// How many elements of the data type are counted as one in an [`Envelope`](crate::Envelope).
    /// That is the size of a record, if the layout tells it.
    #[inline]
    pub const fn unit(self) -> usize {
        if self.0 > 0 && self.0 < FIRST_DIGEST { self.0 as usize } else { 1 }
    }
}

/// Prints as one more item in a list of a call's arguments, or as nothing for the default.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(0) => Ok(()),
            Self::LENGTHS => f.write_str(", the lengths for a gather into a Vec"),
            Self(size @ ..FIRST_DIGEST) => write!(f, ", in records of {size} bytes"),
            Self(digest) => write!(f, ", layout digest {digest:04x}"),
        }
    }
}
