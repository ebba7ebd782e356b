//! The result codes.

use std::ffi::c_int;

use comm::ErrorKind;

/// The result of a call. It is an integer, since C lets a caller put any value in an enum. The codes
/// up to 7 are NCCL's too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(c_int);

#[allow(missing_docs, reason = "the C headers describe them")]
impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const UNHANDLED_ERROR: Self = Self(1);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
    pub const IN_PROGRESS: Self = Self(7);
    pub const NOT_SUPPORTED: Self = Self(8);

    pub(crate) fn of(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidArgument | ErrorKind::InvalidSetting => Self::INVALID_ARGUMENT,
            ErrorKind::InvalidUsage | ErrorKind::Mismatch => Self::INVALID_USAGE,
            ErrorKind::Timeout
            | ErrorKind::PeerLost
            | ErrorKind::Aborted
            | ErrorKind::Network
            | ErrorKind::Evicted => Self::REMOTE_ERROR,
            ErrorKind::System => Self::SYSTEM_ERROR,
            ErrorKind::Unsupported => Self::NOT_SUPPORTED,
            ErrorKind::Internal => Self::INTERNAL_ERROR,
            _ => Self::UNHANDLED_ERROR,
        }
    }

    /// A few words on what the code means.
    pub fn description(self) -> &'static std::ffi::CStr {
        match self {
            Self::SUCCESS => c"success",
            Self::UNHANDLED_ERROR => c"unhandled error",
            Self::SYSTEM_ERROR => c"system error",
            Self::INTERNAL_ERROR => c"internal error",
            Self::INVALID_ARGUMENT => c"invalid argument",
            Self::INVALID_USAGE => c"invalid usage",
            Self::REMOTE_ERROR => {
                c"a rank was lost, aborted or came too late, or a connection broke"
            }
            Self::IN_PROGRESS => c"in progress",
            Self::NOT_SUPPORTED => c"not supported",
            _ => c"unknown result code",
        }
    }
}
