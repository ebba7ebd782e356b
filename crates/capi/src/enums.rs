//! The header's enums. C lets a caller put any integer in one, so here they are integers.

use std::ffi::c_int;

use comm::rma::{Atomic, Compare};
use comm::{Call, DataType, ReduceOp};
use iccl_core::rma::AtomicOp;
use iccl_ffi::arguments::choose;
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::operation::DataTypeCode;

use crate::communicator::infinicclComm_t;
use crate::operators::OPERATORS;

/// An index into [`DataType::ALL`], which `infinicclNumTypes` and then the indexed types follow.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct infinicclDataType_t(c_int);

impl DataTypeCode for infinicclDataType_t {
    #[inline]
    fn check(self) -> Outcome<DataType> {
        let index = self.0 as usize;
        let indexed = || DataType::INDEXED.get(index.checked_sub(DataType::ALL.len() + 1)?);
        DataType::ALL.get(index).or_else(indexed).copied().ok_or_else(|| {
            let (number, last) = (self.0, DataType::ALL.len() - 1);
            let problem = format_args!("is {number}, but must be 0 to {last}, or an indexed type");
            CError::argument("datatype", problem)
        })
    }
}

impl From<DataType> for infinicclDataType_t {
    fn from(dtype: DataType) -> Self {
        Self(dtype as c_int + c_int::from(dtype.indexed_value().is_some()))
    }
}

/// The number of an operator, which is built in or which the program has created.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct infinicclRedOp_t(pub(crate) c_int);

impl infinicclRedOp_t {
    /// Returns the call that `reduce` builds, with this operator of `comm`.
    #[inline(always)]
    pub(crate) fn apply<B>(
        self,
        comm: infinicclComm_t,
        reduce: impl FnOnce(ReduceOp) -> Call<B>,
    ) -> Outcome<Call<B>> {
        OPERATORS.apply(comm, self.0, reduce)
    }
}

/// Which memory a scalar is in.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct infinicclScalarResidence_t(pub(crate) c_int);

/// An index into [`AtomicOp::ALL`].
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct infinicclAtomicOp_t(c_int);

impl infinicclAtomicOp_t {
    /// Reads only the words that the operator needs.
    #[inline]
    pub(crate) fn check<W>(
        self,
        operand: impl FnOnce() -> Outcome<W>,
        expected: impl FnOnce() -> Outcome<W>,
    ) -> Outcome<Atomic<W>> {
        Ok(match choose("op", self.0, &AtomicOp::ALL)? {
            AtomicOp::Load => Atomic::Load,
            AtomicOp::Set => Atomic::Set(operand()?),
            AtomicOp::Add => Atomic::Add(operand()?),
            AtomicOp::And => Atomic::And(operand()?),
            AtomicOp::Or => Atomic::Or(operand()?),
            AtomicOp::Xor => Atomic::Xor(operand()?),
            AtomicOp::CompareSwap => Atomic::CompareSwap { new: operand()?, expected: expected()? },
        })
    }
}

/// The comparison that a wait makes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct infinicclCompare_t(c_int);

impl infinicclCompare_t {
    #[inline]
    pub(crate) fn check(self) -> Outcome<Compare> {
        use Compare::*;
        choose("compare", self.0, &[Equal, NotEqual, Less, LessOrEqual, Greater, GreaterOrEqual])
    }
}
