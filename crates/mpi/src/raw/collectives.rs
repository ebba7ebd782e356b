//! MPI's non-blocking collectives.

use iccl_compose::Collective;
use iccl_core::{DataType, ErrorDetail, OpKind, ReduceOp, Result};
use mpi::ffi;

use super::{Communicator, Request, call};

impl Communicator {
    /// Whether every MPI reduces `dtype` by `reduce` as we do, apart from the order.
    pub(crate) fn supports_reduction(dtype: DataType, reduce: ReduceOp) -> bool {
        handles(dtype, reduce).is_some()
    }

    /// Starts `collective`.
    ///
    /// # Safety
    ///
    /// Every rank starts matching collectives in the same order. The buffers are disjoint and large
    /// enough, and they and the layouts stay valid and untouched until the request has completed.
    #[inline]
    pub(crate) unsafe fn start(self, collective: &Collective<'_>) -> Result<Request> {
        let Collective { kind, reduction, root, count, vector, .. } = *collective;
        let (send, recv) = (collective.input.cast(), collective.output.cast());
        let (mpi, comm, mut started) = (self.mpi, self.handle, Request::null());
        let _guard = mpi.library.enter()?;
        let request = &mut started.0;
        let unknown = || ErrorDetail::Internal(format!("MPI has no {collective:?}"));
        // SAFETY: the handle is valid. This function requires that the buffers and layouts fit the
        // collective and outlive the request, and that the other ranks start the same collective.
        unsafe {
            let (ty, op) = match reduction {
                Some((dtype, reduce)) => handles(dtype, reduce).ok_or_else(unknown)?,
                None => (ffi::RSMPI_UINT8_T, ffi::RSMPI_SUM),
            };
            let Some((input, output)) = vector else {
                match kind {
                    OpKind::AllReduce => {
                        call!(mpi, MPI_Iallreduce(send, recv, count, ty, op, comm, request))
                    }
                    OpKind::Reduce => {
                        call!(mpi, MPI_Ireduce(send, recv, count, ty, op, root, comm, request))
                    }
                    OpKind::ReduceScatter => {
                        call!(
                            mpi,
                            MPI_Ireduce_scatter_block(send, recv, count, ty, op, comm, request)
                        )
                    }
                    OpKind::Broadcast => {
                        call!(mpi, MPI_Ibcast(send, count, ty, root, comm, request))
                    }
                    OpKind::AllGather => {
                        call!(mpi, MPI_Iallgather(send, count, ty, recv, count, ty, comm, request))
                    }
                    OpKind::Gather => {
                        call!(
                            mpi,
                            MPI_Igather(send, count, ty, recv, count, ty, root, comm, request)
                        )
                    }
                    OpKind::Scatter => {
                        call!(
                            mpi,
                            MPI_Iscatter(send, count, ty, recv, count, ty, root, comm, request)
                        )
                    }
                    OpKind::AllToAll => {
                        call!(mpi, MPI_Ialltoall(send, count, ty, recv, count, ty, comm, request))
                    }
                    _ => return Err(unknown().into()),
                }
                return Ok(started);
            };
            let (scounts, sdispls) = (input.counts.as_ptr(), input.offsets.as_ptr());
            let (rcounts, rdispls) = (output.counts.as_ptr(), output.offsets.as_ptr());
            match kind {
                OpKind::ReduceScatter => {
                    call!(mpi, MPI_Ireduce_scatter(send, recv, scounts, ty, op, comm, request))
                }
                OpKind::AllGather => {
                    call!(
                        mpi,
                        MPI_Iallgatherv(send, count, ty, recv, rcounts, rdispls, ty, comm, request)
                    )
                }
                OpKind::Gather => {
                    call!(
                        mpi,
                        MPI_Igatherv(
                            send, count, ty, recv, rcounts, rdispls, ty, root, comm, request
                        )
                    )
                }
                OpKind::Scatter => {
                    call!(
                        mpi,
                        MPI_Iscatterv(
                            send, scounts, sdispls, ty, recv, count, ty, root, comm, request
                        )
                    )
                }
                OpKind::AllToAll => call!(
                    mpi,
                    MPI_Ialltoallv(
                        send, scounts, sdispls, ty, recv, rcounts, rdispls, ty, comm, request
                    )
                ),
                _ => return Err(unknown().into()),
            }
        }
        Ok(started)
    }
}

/// MPI's datatype and operator for a reduction that we leave to it.
///
/// MPI has no 8-bit or 16-bit floats and no average, and its minimum and maximum may drop a NaN.
/// Releases in wide use saturate sums of 8 and 16 bits, or compare unsigned integers as signed.
#[inline]
fn handles(dtype: DataType, reduce: ReduceOp) -> Option<(ffi::MPI_Datatype, ffi::MPI_Op)> {
    // SAFETY: these statics are constants of rsmpi's C shim, which nothing writes.
    unsafe {
        let (ty, is_integer) = match dtype {
            DataType::I32 => (ffi::RSMPI_INT32_T, true),
            DataType::I64 => (ffi::RSMPI_INT64_T, true),
            DataType::F32 => (ffi::RSMPI_FLOAT, false),
            DataType::F64 => (ffi::RSMPI_DOUBLE, false),
            _ => return None,
        };
        match reduce {
            ReduceOp::Sum => Some((ty, ffi::RSMPI_SUM)),
            ReduceOp::Prod => Some((ty, ffi::RSMPI_PROD)),
            ReduceOp::Max if is_integer => Some((ty, ffi::RSMPI_MAX)),
            ReduceOp::Min if is_integer => Some((ty, ffi::RSMPI_MIN)),
            ReduceOp::And if is_integer => Some((ty, ffi::RSMPI_BAND)),
            ReduceOp::Or if is_integer => Some((ty, ffi::RSMPI_BOR)),
            ReduceOp::Xor if is_integer => Some((ty, ffi::RSMPI_BXOR)),
            _ => None,
        }
    }
}
