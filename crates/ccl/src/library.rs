//! A vendor's collective library, once it is loaded.

use std::ffi::c_int;

use iccl_core::{DataType, Error, ErrorDetail, ReduceOp, Result};
use iccl_device::Device;
use libloading::Library;
use nccl_sys::{Code, SUCCESS, Symbols, Transfers, hccl};

use crate::control::{ApiError, Control, RawRankInfo};
use crate::flavor::{ApiKind, FlavorSpec};
use crate::handle::Submitter;
use crate::hccl::HcclSubmitter;
use crate::{CclFlavor, CclUniqueId, Comm, Spawn};

/// From this release of NCCL on, an abort inside a group sets the abort flag at once, and frees the
/// communicator only at the end of the group.
const DEFERRED_FREEING: u32 = 2_22_00;

/// The state of a call that has not failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallState {
    Done,
    InProgress,
}

/// A rank's place in a new communicator.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo {
    /// Its rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How many of them are threads of this process.
    pub local: usize,
    /// Its device.
    pub device: Device,
}

/// The functions that move data.
enum TransferApi {
    Nccl(Transfers),
    Hccl(hccl::Transfers),
}

/// One vendor's collective library.
pub struct CclLibrary {
    pub(crate) spec: FlavorSpec,
    pub(crate) control: Control,
    transfers: TransferApi,
    version: u32,
}

impl CclLibrary {
    /// Looks up the functions of `flavor` in `library`.
    ///
    /// # Errors
    ///
    /// The rest of a sentence that starts with the file's name, such as "lacks mcclCommMcDevice".
    pub fn load(library: &'static Library, flavor: CclFlavor) -> Result<Self, String> {
        let spec = flavor.spec();
        let symbols = Symbols { library, prefix: spec.prefix };
        let tables = spec.marker.map_or(Ok(()), |marker| symbols.require(marker)).and_then(|()| {
            // SAFETY: whoever opened the library trusts it, and functions of these names have one
            // signature in every release of every vendor's.
            unsafe {
                let control = Control::load(symbols, spec.api_kind)?;
                Ok((
                    control,
                    match spec.api_kind {
                        ApiKind::Nccl | ApiKind::Cncl => {
                            TransferApi::Nccl(Transfers::load(symbols)?)
                        }
                        ApiKind::Hccl => TransferApi::Hccl(hccl::Transfers::load(symbols)?),
                    },
                ))
            }
        });
        let (control, transfers) = tables.map_err(|missing| missing.to_string())?;
        let mut loaded = Self { spec, control, transfers, version: 0 };
        let version = loaded.control.version();
        loaded.version =
            version.map_err(|error| format!("tells no version: {}", loaded.error(error)))?;
        Ok(loaded)
    }

    /// Such as "NCCL 2.28.3".
    pub fn name(&self) -> String {
        let version = self.version;
        if version == 0 {
            return self.spec.name.into();
        }
        format!("{} {}.{}.{}", self.spec.name, version / 10000, version / 100 % 100, version % 100)
    }

    /// The version as major × 10000 + minor × 100 + patch, whatever the library's own encoding. It
    /// is 0 for Ascend's, which does not tell.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Whether a [`Call`](crate::Call) may ask for this reduction. Floats are combined in the
    /// library's own order and precision.
    #[inline]
    pub fn supports_reduction(&self, dtype: DataType, op: ReduceOp) -> bool {
        self.spec.reduction(self.version, dtype, op).is_some()
    }

    /// Whether [`Comm::split`] works.
    pub fn can_split(&self) -> bool {
        self.control.can_split()
    }

    /// Whether its calls can be aborted only by aborting their stream, which the device must support
    /// and a graph's replay does not.
    pub fn aborts_streams(&self) -> bool {
        matches!(self.transfers, TransferApi::Hccl(_))
    }

    /// A new id, which every rank passes to [`Self::join`].
    pub fn unique_id(&self) -> Result<CclUniqueId> {
        self.control.unique_id().map_err(|error| self.error(error))
    }

    /// Waits for all ranks to join `id`. The caller has made its device current.
    pub fn join(
        &'static self,
        id: &CclUniqueId,
        rank_info: RankInfo,
        spawn: Spawn,
    ) -> Result<Comm> {
        let RankInfo { rank, size, local, device } = rank_info;
        let rank_info = RawRankInfo {
            rank: int("rank", rank)?,
            size: int("size", size)?,
            local,
            device: int("device", device.index())?,
        };
        let submitter = match &self.transfers {
            TransferApi::Nccl(api) => Submitter::Nccl(api),
            TransferApi::Hccl(api) => {
                Submitter::Hccl(HcclSubmitter::new(api, device, rank)?.into())
            }
        };
        // In an older library, a thread can be interrupted during connection set-up only if the
        // communicator is non-blocking. In a newer one, that would cost a thread for each call.
        let joined = self.control.join(id, rank_info, self.defers_freeing());
        let new_comm = joined.map_err(|error| self.error(error))?;
        // SAFETY: this library has just created the communicator on this thread, and nothing else
        // owns it.
        unsafe { Comm::new(self, new_comm, submitter, spawn) }
    }

    /// Whether the library aborts as [`DEFERRED_FREEING`] describes.
    pub(crate) fn defers_freeing(&self) -> bool {
        self.spec.api_kind == ApiKind::Nccl && self.version >= DEFERRED_FREEING
    }

    #[inline]
    pub(crate) fn call_state(&self, function: &'static str, code: Code) -> Result<CallState> {
        match code {
            SUCCESS => Ok(CallState::Done),
            _ if self.control.is_in_progress(code) => Ok(CallState::InProgress),
            _ => Err(self.error(ApiError { function, code })),
        }
    }

    #[cold]
    pub(crate) fn error(&self, ApiError { function, code }: ApiError) -> Error {
        let call = format!("{}{function}", self.spec.prefix);
        ErrorDetail::Vendor { call, code, text: self.control.explain(code) }.into()
    }
}

/// Converts the argument `name` to the `int` that the library takes.
pub(crate) fn int(name: &'static str, value: usize) -> Result<c_int> {
    c_int::try_from(value).map_err(|_| {
        ErrorDetail::argument(name, format!("is {value}, but the vendor's limit is {}", c_int::MAX))
    })
}
