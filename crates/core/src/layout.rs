//! What the ranks of a call must agree on about its elements, beyond their [`DataType`](crate::DataType).

use std::fmt;

use crate::signature::mix;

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
const DIGESTS: usize = 4091;

/// With any of these flags, the lower bits are a digest of an array's description.
const NAMED_TYPE: u16 = 0x2000;
const BYTE_SWAPPED: u16 = 0x4000;
const FORTRAN: u16 = 0x8000;
const DESCRIPTION: u16 = NAMED_TYPE - 1;

impl Layout {
    /// The lengths that ranks exchange before a gather whose receivers do not know them.
    pub const LENGTHS: Self = Self(DESCRIPTION);

    /// A pickled Python object, or what ranks tell each other about one.
    pub const OBJECT: Self = Self(DESCRIPTION - 1);

    /// A pickled object that a collective sends as a message. No receive of the program's matches it.
    pub const OBJECT_OF_COLLECTIVE: Self = Self(DESCRIPTION - 2);

    /// The flags by which Python's ranks agree on which windows to release.
    pub const WINDOWS_IN_USE: Self = Self(DESCRIPTION - 3);

    /// A *hint* that a message's `u8`s are booleans. Only a send from host memory may have a hint. It
    /// tells the type to a receive that has none, and any other receive ignores it.
    pub const BOOL_HINT: Self = Self(BYTE_SWAPPED | DESCRIPTION);

    /// A [hint](Self::BOOL_HINT) that a message's floats are the parts of complex numbers.
    pub const COMPLEX_HINT: Self = Self(Self::BOOL_HINT.0 - 1);

    /// The layout of a receive that this one, of a send, matches.
    #[inline]
    pub fn without_hint(self) -> Self {
        if matches!(self, Self::BOOL_HINT | Self::COMPLEX_HINT) { Self::default() } else { self }
    }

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

    /// An array of another language. `type_name` describes elements whose type the library does not
    /// know, and `fortran_shape` is the shape of an array in column-major order.
    ///
    /// The digest has 13 bits, so one in 8,192 pairs of descriptions is not told apart. Arrays that
    /// differ in their order or their byte order always are.
    pub fn of_array(
        type_name: Option<&str>,
        is_byte_swapped: bool,
        fortran_shape: Option<&[i64]>,
    ) -> Self {
        let flags = if type_name.is_some() { NAMED_TYPE } else { 0 }
            | if is_byte_swapped { BYTE_SWAPPED } else { 0 }
            | if fortran_shape.is_some() { FORTRAN } else { 0 };
        let letters = type_name.unwrap_or_default().bytes().map(u64::from);
        let sizes = fortran_shape.unwrap_or_default().iter().map(|&size| size as u64);
        Self(flags | letters.chain(sizes).fold(0, mix) as u16 & DESCRIPTION)
    }
}

/// Prints as one more item in a list of a call's arguments, or as nothing for the default.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(0) | Self::BOOL_HINT | Self::COMPLEX_HINT => Ok(()),
            Self::LENGTHS => f.write_str(", the lengths for a gather into a Vec"),
            Self::OBJECT => f.write_str(", for a pickled object"),
            Self::OBJECT_OF_COLLECTIVE => f.write_str(", for a pickled object in a collective"),
            Self::WINDOWS_IN_USE => f.write_str(", to create or close a window"),
            Self(size @ ..FIRST_DIGEST) => write!(f, ", in records of {size} bytes"),
            Self(digest @ ..NAMED_TYPE) => write!(f, ", layout digest {digest:04x}"),
            Self(bits) => {
                if bits & NAMED_TYPE != 0 {
                    f.write_str(", of a structured or other opaque type")?;
                }
                if bits & BYTE_SWAPPED != 0 {
                    f.write_str(", in the other byte order")?;
                }
                if bits & FORTRAN != 0 {
                    f.write_str(", in Fortran order")?;
                }
                let of = if bits & FORTRAN != 0 { "type and shape" } else { "type" };
                write!(f, ", {of} digest {:04x}", bits & DESCRIPTION)
            }
        }
    }
}
