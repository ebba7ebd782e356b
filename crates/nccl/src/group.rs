//! Groups of calls that run concurrently.

use iccl_ffi::error::Outcome;
use iccl_ffi::recording;

use crate::export::export;
use crate::jobs;
use crate::result::Progress;
use crate::state::Ready;

/// Ends the innermost group. If that is the outermost, it is run, unless `verdict` is an error.
pub(crate) fn end(verdict: Outcome) -> Outcome<Progress> {
    let closed = recording::close(|| verdict, Ready::despite_jobs);
    let progress = jobs::end_group();
    iccl_ffi::group::run(closed?.1).map(|()| progress)
}

export! {
    fn ncclGroupStart() {
        recording::open();
        Ok(())
    }

    fn ncclGroupEnd() {
        end(Ok(()))
    }
}
