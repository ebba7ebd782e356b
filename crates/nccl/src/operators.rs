//! Reduction operators.

use std::ffi::{c_int, c_void};

use comm::{Call, ReduceOp};
use iccl_ffi::arguments::write_result;
use iccl_ffi::error::Outcome;
use iccl_ffi::handles::Handle;
use iccl_ffi::operation::DataTypeCode;
use iccl_ffi::operators::Operators;

use crate::export::export;
use crate::operations::Type;
use crate::state::{COMMS, Ready};

pub(crate) static OPERATORS: Operators = {
    use ReduceOp::*;
    Operators::new(&[Some(Sum), Some(Prod), Some(Max), Some(Min), Some(Avg)])
};

/// An `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct RedOp(c_int);

impl RedOp {
    /// Returns the call that `reduce` builds with this operator, for elements of `datatype`.
    #[inline(always)]
    pub(crate) fn apply<B>(
        self,
        comm: &Ready,
        datatype: Type,
        reduce: impl FnOnce(ReduceOp) -> Call<B>,
    ) -> Outcome<Call<B>> {
        // NCCL's average of integers divides a sum that has wrapped, and nccl-tests expects that.
        let wraps = || datatype.check().is_ok_and(|dtype| !dtype.is_float());
        OPERATORS.apply(comm.handle, self.0, |op| {
            reduce(if op == ReduceOp::Avg && wraps() { ReduceOp::WrappingAvg } else { op })
        })
    }
}

export! {
    fn ncclRedOpCreatePreMulSum(
        op: *mut c_int, scalar: *const c_void, datatype: Type, residence: c_int, comm: Handle,
    ) {
        // SAFETY: `op` is null or writable, and `scalar` is null or an element of `datatype` in the
        // memory that `residence` names.
        unsafe {
            write_result("op", op, || {
                COMMS.get(comm)?;
                OPERATORS.create(comm, scalar, datatype.check()?, residence)
            })
        }
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) {
        OPERATORS.destroy(comm, op)
    }
}
