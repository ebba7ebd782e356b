//! What NCCL has and we do not. Each of these functions fails, with a message that says so.

use std::ffi::{c_int, c_void};

use iccl_ffi::error::{CError, Outcome};

use crate::config::{self, Header};
use crate::export::export;
use crate::result::report;
use crate::{group, set_up};

const DEVICE_API: &str = "NCCL's device API";
const PARAMETERS: &str = "NCCL's parameter API";

fn refusal(what: &str) -> CError {
    _ = set_up();
    CError::usage(format_args!("InfiniCCL, which is in use in place of NCCL, does not have {what}"))
}

/// Exports functions that fail whatever they are given. C's callers remove their own arguments, so
/// these need not declare any.
macro_rules! refuse {
    ($what:expr => $($name:ident)*) => {$(
        export! {
            fn $name() { Outcome::<()>::Err(refusal($what)) }
        }
    )*};
}

refuse!(DEVICE_API =>
    ncclDevCommCreate ncclDevCommDestroy
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
    ncclGetPeerDevicePointer
    ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement
    ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
);

refuse!("NCCL's windows and one-sided operations" =>
    ncclWinGetUserPtr ncclPutSignal ncclSignal ncclWaitSignal
);

refuse!(PARAMETERS =>
    ncclParamBind ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter ncclParamGetStr
    ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
    ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
);

export! {
    /// The group is ended, and its calls are dropped.
    fn ncclGroupSimulateEnd(_simInfo: *mut c_void) {
        group::end(Err(refusal("an estimate of a group's time")))
    }

    fn ncclSetEncryption(config: *const Header) {
        // SAFETY: `config` is null or as long as it claims.
        if unsafe { config::asks_for_encryption(config) }? {
            return Err(refusal("encryption"));
        }
        Ok(())
    }

    fn ncclLLA2ACalcSlots(_maxElts: c_int, _maxEltSize: c_int) -> c_int {
        report(refusal(DEVICE_API).context("ncclLLA2ACalcSlots"));
        0
    }

    fn ncclParamDumpAll() -> () {
        report(refusal(PARAMETERS).context("ncclParamDumpAll"));
    }

    /// The log's variables are read only once.
    fn ncclResetDebugInit() -> () {}
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {}
